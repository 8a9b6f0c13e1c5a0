#include "summaryd/notify/webhook.h"

#include <curl/curl.h>

#include <memory>

#include "runtime/base/names.h"
#include "runtime/base/status.h"

namespace summaryd {
namespace {

// libcurl's options and results are of type long.
using CurlLong = long;  // NOLINT(google-runtime-int)

absl::StatusOr<std::string> HostOfUrl(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    std::string value = curl_url_get(parsed.get(), which, &text, 0) == CURLUE_OK ? text : "";
    curl_free(text);
    return value;
  };
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK ||
      (part(CURLUPART_SCHEME) != "http" && part(CURLUPART_SCHEME) != "https")) {
    return Invalid("the webhook is not an http:// or https:// URL");
  }
  return part(CURLUPART_HOST);
}

size_t Discard(char* /*bytes*/, size_t size, size_t count, void* /*unused*/) {
  return size * count;
}

}  // namespace

absl::Status CheckWebhookUrl(const std::string& url) { return HostOfUrl(url).status(); }

absl::Status PostOverHttp(const std::string& url, const std::string& json) {
  static const CURLcode kInitialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  SUMMARYD_ASSIGN_OR_RETURN(const std::string host, HostOfUrl(url));
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  if (kInitialized != CURLE_OK || !curl) return absl::UnavailableError("libcurl did not start");
  // Without the empty Expect, a large body first waits a second for a "100 Continue".
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"),
      curl_slist_free_all);
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl.get(), CURLOPT_POSTFIELDS, json.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_USERAGENT, "summaryd/" SUMMARYD_VERSION);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Discard);
  curl_easy_setopt(curl.get(), CURLOPT_TIMEOUT, CurlLong{5});
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, CurlLong{1});
  if (IsLoopback(host)) curl_easy_setopt(curl.get(), CURLOPT_NOPROXY, "*");

  if (const CURLcode result = curl_easy_perform(curl.get()); result != CURLE_OK) {
    return absl::UnavailableError(curl_easy_strerror(result));
  }
  CurlLong code = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &code);
  if (code >= 200 && code < 300) return absl::OkStatus();
  const bool retry = code >= 500 || code == 408 || code == 429;
  return {retry ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
          absl::StrFormat("it answered HTTP %d", code)};
}

}  // namespace summaryd
