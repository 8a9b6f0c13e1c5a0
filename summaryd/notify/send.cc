#include "summaryd/notify/send.h"

#include <openssl/hmac.h>

#include <algorithm>
#include <array>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/base/url.h"
#include "summaryd/notify/command.h"
#include "summaryd/notify/network.h"
#include "summaryd/notify/payloads.h"
#include "summaryd/notify/pending.h"

namespace summaryd {
namespace {

using enum Receiver::Type;

struct Request {
  std::string url;
  std::vector<std::string> headers;
  std::string body;
};

std::string Sign(const std::string& key, const std::string& body) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(body.data()), body.size(), digest.data(), &size);
  return "sha256=" + absl::BytesToHexString(std::string(digest.begin(), digest.begin() + size));
}

Request RequestFor(const Receiver& receiver, std::span<const Message> messages) {
  Request request = {.url = receiver.url, .headers = {}, .body = ""};
  const size_t query = std::min(request.url.find('?'), request.url.size());
  if (receiver.type == kSlack) {
    request.body = SlackPayload(receiver, messages);
  } else if (receiver.type == kDiscord) {
    request.body = DiscordPayload(receiver, messages);
    // Without `wait` it answers 204 even for a message that it drops.
    if (!absl::StrContains(request.url, "wait=")) {
      request.url += query == request.url.size() ? "?wait=true" : "&wait=true";
    }
    request.headers.emplace_back("User-Agent: DiscordBot (summaryd, " SUMMARYD_VERSION ")");
  } else if (receiver.type == kPagerDuty) {
    request.body = PagerDutyPayload(receiver, messages[0]);
  } else if (receiver.type == kAlertmanager) {
    request.body = AlertmanagerPayload(receiver, messages, UnixSeconds());
    std::string path = request.url.substr(0, query);
    if (path.ends_with('/')) path.pop_back();
    if (!path.ends_with("/api/v2/alerts")) path += "/api/v2/alerts";
    request.url.replace(0, query, path);
  } else {
    request.body = WebhookPayload(receiver, messages[0]);
    request.headers.push_back("X-Summaryd-Event: " + WordOf(messages[0].event));
    if (!receiver.secret.empty()) {
      request.headers.push_back("X-Summaryd-Signature: " + Sign(receiver.secret, request.body));
    }
  }
  return request;
}

// Servers like to quote the request in an error.
std::string WithoutSecrets(std::string text, const Receiver& receiver) {
  const Url url = ParseUrl(receiver.url).value_or(Url());
  std::string all = absl::StrCat(url.path, " ", url.query);
  for (const auto& [name, value] : receiver.headers) absl::StrAppend(&all, " ", value);
  std::vector<std::string> secrets = absl::StrSplit(all, absl::ByAnyChar("/ &="));
  std::erase_if(secrets, [](const std::string& part) { return part.size() < 4; });
  secrets.insert(secrets.end(), {receiver.secret, url.user, url.password});
  std::ranges::sort(secrets, std::greater(), &std::string::size);
  for (const std::string& secret : secrets) {
    if (!secret.empty()) absl::StrReplaceAll({{secret, "***"}}, &text);
  }
  return text;
}

// The text in which a JSON answer gives its reason. Discord and PagerDuty call it "message",
// Telegram "description" and ntfy "error". Google Chat nests it in an "error" object.
std::string ReasonIn(const Json& json) {
  const auto error = json.find("error");
  const Json& holder = error != json.end() && error->is_object() ? *error : json;
  for (const char* key : {"message", "description", "error"}) {
    if (const auto found = holder.find(key); found != holder.end() && found->is_string())
      return found->get<std::string>();
  }
  return "";
}

// The services' own short reasons: Slack's one word, or that of a JSON object.
std::string GistOf(const std::string& body, const Receiver& receiver) {
  const Json json = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  std::string gist(absl::StripAsciiWhitespace(body));
  if (json.is_object()) {
    gist = ReasonIn(json);
  } else if (!std::ranges::all_of(gist,
                                  [](char c) { return absl::ascii_islower(c) || c == '_'; })) {
    return "";
  }
  return gist.empty() ? "" : " (" + Printable(WithoutSecrets(gist, receiver), 100) + ")";
}

Outcome SendOverHttp(const Receiver& receiver, const Request& request,
                     const std::atomic<bool>& cancel) {
  const absl::StatusOr<HttpReply> reply =
      PostJson(receiver, request.url, request.headers, request.body, cancel);
  if (!reply.ok()) return {.status = reply.status(), .pause = {}, .answer = ""};
  const int code = reply->code;
  const std::string answer = absl::StrCat("HTTP ", code, GistOf(reply->body, receiver));
  const Duration pause = PauseAskedBy(*reply);
  if (code >= 200 && code < 300)
    return {.status = absl::OkStatus(), .pause = pause, .answer = answer};
  absl::StatusCode kind = absl::StatusCode::kFailedPrecondition;
  if (code >= 500 || code == 408 || code == 429) kind = absl::StatusCode::kUnavailable;
  // Discord bans addresses that keep calling a deleted webhook.
  if (code == 404 && receiver.type == kDiscord) kind = absl::StatusCode::kNotFound;
  return {.status = {kind, "it answered " + answer}, .pause = pause, .answer = ""};
}

}  // namespace

Outcome Send(const Receiver& receiver, std::span<const Message> messages,
             const std::atomic<bool>& cancel) {
  if (!receiver.unusable.empty()) {
    return {.status = absl::FailedPreconditionError(receiver.unusable), .pause = {}, .answer = ""};
  }
  if (receiver.type == kEmail) {
    return SendMail(receiver, messages[0].recipients.empty() ? receiver.to : messages[0].recipients,
                    MailPayload(receiver, messages, UnixSeconds()), cancel);
  }
  if (receiver.type == kCommand) {
    return RunCommand(receiver, WordOf(messages[0].event),
                      Dump(ToJson(messages[0].incident)) + "\n", cancel);
  }
  Outcome outcome = SendOverHttp(receiver, RequestFor(receiver, messages), cancel);
  const v1::Incident::Delivery& told = DeliveryOf(messages[0].incident, receiver.name);
  if (receiver.type != kPagerDuty || !outcome.status.ok() || told.resolved() ||
      PageOf(messages[0], receiver.name) == told.pages()) {
    return outcome;
  }
  // The new alert has paged, and now replaces the one that somebody may have acknowledged.
  std::this_thread::sleep_for(RateLimitsOf(kPagerDuty).spacing);
  return SendOverHttp(receiver,
                      {.url = receiver.url,
                       .headers = {},
                       .body = PagerDutyResolve(receiver, messages[0].incident, told.pages())},
                      cancel);
}

RateLimits RateLimitsOf(Receiver::Type type) {
  // Slack takes a message a second, and PagerDuty 120 a minute.
  if (type == kSlack || type == kDiscord || type == kEmail) {
    return {.max_batch = SIZE_MAX, .spacing = std::chrono::seconds(1), .read_by_people = true};
  }
  if (type == kPagerDuty) return {.spacing = std::chrono::milliseconds(500)};
  return {.max_batch = type == kAlertmanager ? 64U : 1U};
}

}  // namespace summaryd
