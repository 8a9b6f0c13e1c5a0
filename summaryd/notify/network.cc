#include "summaryd/notify/network.h"

#include <curl/curl.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"
#include "summaryd/base/issuers.h"
#include "summaryd/base/url.h"

namespace summaryd {
namespace {

// libcurl's options and results are of type long.
using CurlLong = long;  // NOLINT(google-runtime-int)

constexpr double kMaxPauseSeconds = 3600;

// One transfer, with what both protocols need.
class Transfer {
 public:
  Transfer(const Receiver& receiver, const std::string& url, const std::atomic<bool>& cancel) {
    static const CURLcode kInitialized = curl_global_init(CURL_GLOBAL_DEFAULT);
    if (kInitialized == CURLE_OK) curl_.reset(curl_easy_init());
    Set(CURLOPT_URL, url.c_str());
    Set(CURLOPT_NOSIGNAL, CurlLong{1});
    Set(CURLOPT_TIMEOUT_MS,
        CurlLong{std::chrono::ceil<std::chrono::milliseconds>(receiver.timeout).count()});
    Set(CURLOPT_NOPROGRESS, CurlLong{0});
    Set(CURLOPT_XFERINFODATA, &cancel);
    Set(
        CURLOPT_XFERINFOFUNCTION, +[](void* flag, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
          return static_cast<const std::atomic<bool>*>(flag)->load() ? 1 : 0;
        });
    const std::string system_issuers = SystemIssuersFile();
    const auto folder = receiver.ca_file.empty() ? GetEnv("SSL_CERT_DIR") : std::nullopt;
    Set(CURLOPT_CAINFO, (receiver.ca_file.empty() ? system_issuers : receiver.ca_file).c_str());
    Set(CURLOPT_CAPATH, folder ? folder->c_str() : nullptr);
    Set(CURLOPT_PROXY_CAINFO, system_issuers.c_str());
    if (IsLoopback(ParseUrl(url).value_or(Url()).host)) Set(CURLOPT_NOPROXY, "*");
  }

  template <typename Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  // A transfer takes one list.
  void SetList(CURLoption option, const std::vector<std::string>& items) {
    for (const std::string& item : items)
      list_.reset(curl_slist_append(list_.release(), item.c_str()));
    Set(option, list_.get());
  }

  CURLcode Perform() { return curl_ ? curl_easy_perform(curl_.get()) : CURLE_FAILED_INIT; }

  int code() const {
    CurlLong code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

 private:
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> list_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{nullptr, curl_easy_cleanup};
};

size_t KeepBody(char* bytes, size_t /*one*/, size_t size, void* reply) {
  std::string& body = static_cast<HttpReply*>(reply)->body;
  body.append(bytes, std::min(size, (4 * kKiB) - body.size()));
  return size;
}

size_t KeepHeader(char* bytes, size_t /*one*/, size_t size, void* reply) {
  const std::string line(bytes, size);
  auto& headers = static_cast<HttpReply*>(reply)->headers;
  if (const size_t colon = line.find(':'); colon != std::string::npos && headers.size() < 200) {
    headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
  }
  return size;
}

size_t GiveMail(char* out, size_t size, size_t count, void* unsent) {
  std::string_view& rest = *static_cast<std::string_view*>(unsent);
  const size_t copied = rest.copy(out, size * count);
  rest.remove_prefix(copied);
  return copied;
}

// libcurl reports only the last answer of a mail server, so the answer to each RCPT is read from
// its trace of the dialogue.
struct RecipientAnswers {
  std::vector<int> codes;  // In the order of the recipients.
  bool awaited = false;
};

int NoteRecipientAnswer(CURL* /*curl*/, curl_infotype type, char* bytes, size_t size, void* state) {
  auto& answers = *static_cast<RecipientAnswers*>(state);
  const std::string_view line(bytes, size);
  if (type == CURLINFO_HEADER_OUT) answers.awaited = line.starts_with("RCPT TO:");
  if (type == CURLINFO_HEADER_IN && std::exchange(answers.awaited, false))
    answers.codes.push_back(static_cast<int>(ParseUnsigned(line.substr(0, 3)).value_or(0)));
  return 0;
}

std::string Explain(CURLcode result, const Receiver& receiver) {
  switch (result) {
    case CURLE_OPERATION_TIMEDOUT: return "it did not answer in time";
    case CURLE_PEER_FAILED_VERIFICATION:
      return receiver.ca_file.empty()
                 ? "its certificate is not trusted, or is for another host; ca_file names other "
                   "issuers"
                 : "its certificate is not from ca_file, or is for another host";
    case CURLE_USE_SSL_FAILED: return "it offers no TLS; tls = false sends without";
    case CURLE_LOGIN_DENIED: return "it refused the user and password";
    default: return curl_easy_strerror(result);
  }
}

}  // namespace

absl::StatusOr<HttpReply> PostJson(const Receiver& receiver, const std::string& url,
                                   const std::vector<std::string>& headers, const std::string& json,
                                   const std::atomic<bool>& cancel) {
  if (!ParseHttpUrl(url))
    return absl::InvalidArgumentError("its URL is not an http:// or https:// one");
  Transfer transfer(receiver, url, cancel);
  std::vector<std::string> all = headers;
  for (const auto& [name, value] : receiver.headers) all.push_back(absl::StrCat(name, ": ", value));
  if (std::ranges::none_of(receiver.headers, [](const auto& header) {
        return absl::AsciiStrToLower(header.first) == "content-type";
      })) {
    all.emplace_back("Content-Type: application/json");
  }
  // Without this header, a large body first waits a second for a "100 Continue".
  all.emplace_back("Expect:");
  HttpReply reply;
  transfer.SetList(CURLOPT_HTTPHEADER, all);
  transfer.Set(CURLOPT_POSTFIELDS, json.c_str());
  transfer.Set(CURLOPT_USERAGENT, "summaryd/" SUMMARYD_VERSION);
  transfer.Set(CURLOPT_WRITEFUNCTION, KeepBody);
  transfer.Set(CURLOPT_WRITEDATA, &reply);
  transfer.Set(CURLOPT_HEADERFUNCTION, KeepHeader);
  transfer.Set(CURLOPT_HEADERDATA, &reply);
  if (const CURLcode result = transfer.Perform(); result != CURLE_OK) {
    return absl::UnavailableError(Explain(result, receiver));
  }
  reply.code = transfer.code();
  return reply;
}

Duration PauseAskedBy(const HttpReply& reply) {
  const auto header = [&](const char* name) {
    const auto found = reply.headers.find(name);
    return found == reply.headers.end() ? "" : found->second;
  };
  std::string text = header("retry-after");
  if (text.empty() && header("x-ratelimit-remaining") == "0")
    text = header("x-ratelimit-reset-after");
  double seconds = 0;
  if (!text.empty() && !absl::SimpleAtod(text, &seconds)) {
    seconds = static_cast<double>(curl_getdate(text.c_str(), nullptr)) - UnixSeconds();
  }
  seconds = seconds > 0 ? std::min(seconds, kMaxPauseSeconds) : 0;
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

Outcome SendMail(const Receiver& receiver, const std::vector<std::string>& recipients,
                 const std::string& mail, const std::atomic<bool>& cancel) {
  RecipientAnswers answers;
  Transfer transfer(receiver, receiver.url, cancel);
  // Nothing has been sent by the time of the greeting, so giving up early there leaves no copy.
  transfer.Set(CURLOPT_CONNECTTIMEOUT, CurlLong{60});
  transfer.Set(CURLOPT_SERVER_RESPONSE_TIMEOUT,
               CurlLong{std::chrono::ceil<std::chrono::seconds>(receiver.timeout).count()});
  transfer.Set(CURLOPT_VERBOSE, CurlLong{1});
  transfer.Set(CURLOPT_DEBUGFUNCTION, NoteRecipientAnswer);
  transfer.Set(CURLOPT_DEBUGDATA, &answers);
  if (receiver.tls) transfer.Set(CURLOPT_USE_SSL, CurlLong{CURLUSESSL_ALL});
  if (!receiver.user.empty()) {
    transfer.Set(CURLOPT_USERNAME, receiver.user.c_str());
    transfer.Set(CURLOPT_PASSWORD, receiver.secret.c_str());
  }
  std::string_view unsent = mail;
  transfer.Set(CURLOPT_MAIL_FROM, receiver.from.c_str());
  transfer.SetList(CURLOPT_MAIL_RCPT, recipients);
  // One colleague who has left must not cost the others their mail.
  transfer.Set(CURLOPT_MAIL_RCPT_ALLLOWFAILS, CurlLong{1});
  transfer.Set(CURLOPT_UPLOAD, CurlLong{1});
  transfer.Set(CURLOPT_READFUNCTION, GiveMail);
  transfer.Set(CURLOPT_READDATA, &unsent);
  const CURLcode result = transfer.Perform();
  int code = transfer.code();
  std::vector<std::string> put_off;
  for (size_t i = 0; i < std::min(answers.codes.size(), recipients.size()); ++i) {
    if (answers.codes[i] / 100 != 4) continue;
    put_off.push_back(recipients[i]);
    // That answer decides, unless the server took a recipient and then refused the mail itself.
    if (result == CURLE_OK || std::ranges::min(answers.codes) >= 400) code = answers.codes[i];
  }
  Outcome outcome;
  outcome.answer = absl::StrFormat("SMTP %d", code);
  if (result == CURLE_OK && !put_off.empty()) {
    outcome.status = absl::UnavailableError(
        absl::StrFormat("it answered SMTP %d for %s", code, absl::StrJoin(put_off, ", ")));
    outcome.answer = "";
    outcome.put_off = std::move(put_off);
  }
  if (result == CURLE_OK) return outcome;
  const bool named = result == CURLE_LOGIN_DENIED || result == CURLE_USE_SSL_FAILED || code < 400;
  outcome.answer = "";
  outcome.status = {
      code >= 500 ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kUnavailable,
      named ? Explain(result, receiver) : absl::StrFormat("it answered SMTP %d", code)};
  return outcome;
}

}  // namespace summaryd
