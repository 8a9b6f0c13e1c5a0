#include "summaryd/base/url.h"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"

namespace summaryd {

std::optional<Url> ParseUrl(const std::string& text) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (std::ranges::any_of(text, absl::ascii_iscntrl) ||
      curl_url_set(parsed.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK) {
    return std::nullopt;
  }
  const auto part = [&](CURLUPart which) {
    char* bytes = nullptr;
    std::string value = curl_url_get(parsed.get(), which, &bytes, 0) == CURLUE_OK ? bytes : "";
    curl_free(bytes);
    return value;
  };
  return Url{.scheme = absl::AsciiStrToLower(part(CURLUPART_SCHEME)),
             .user = part(CURLUPART_USER),
             .password = part(CURLUPART_PASSWORD),
             .host = part(CURLUPART_HOST),
             .path = part(CURLUPART_PATH),
             .query = part(CURLUPART_QUERY)};
}

std::optional<Url> ParseHttpUrl(const std::string& text) {
  std::optional<Url> url = ParseUrl(text);
  return url && (url->scheme == "http" || url->scheme == "https") ? url : std::nullopt;
}

}  // namespace summaryd
