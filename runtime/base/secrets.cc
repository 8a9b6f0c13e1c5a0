#include "runtime/base/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/base/posix.h"

namespace summaryd {
namespace {

constexpr std::string_view kMask = "***";
constexpr size_t kShortestToken = 16;

bool HasWordEndingIn(const std::string& name, std::initializer_list<std::string_view> endings) {
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToUpper(name), '_');
  return std::ranges::any_of(words, [&](const std::string& word) {
    return std::ranges::any_of(endings, [&](std::string_view end) { return word.ends_with(end); });
  });
}

bool IsSecret(const std::string& name, const std::string& value) {
  // The value of a variable such as SSH_AUTH_SOCK only says where the secret is.
  if (value.starts_with('/') && access(value.c_str(), F_OK) == 0) return false;
  if (HasWordEndingIn(name, {"PASSWORD", "PASSWD", "PASSPHRASE", "PASS", "PWD", "SECRET"}))
    return value.size() >= 4 && name != "PWD" && name != "OLDPWD";
  // A shorter value is a setting such as "false", and would mask ordinary words.
  return value.size() >= 6 && HasWordEndingIn(name, {"KEY", "TOKEN", "CREDENTIAL", "CREDENTIALS",
                                                     "AUTH", "AUTHORIZATION", "HOOK", "COOKIE"});
}

// `url` starts after "://". Returns the offset of the "@" that ends its user and password, or npos.
size_t EndOfUserInfo(std::string_view url) {
  const std::string_view authority = url.substr(0, url.find_first_of("/?#"));
  if (const size_t at = authority.rfind('@'); at != std::string_view::npos) return at;
  // What follows the colon is no port, so it is a password with an unescaped "/", "?" or "#".
  const size_t colon = authority.rfind(':');
  const bool has_password = colon != std::string_view::npos && !authority.starts_with('[') &&
                            !std::ranges::all_of(authority.substr(colon + 1), absl::ascii_isdigit);
  return has_password ? url.rfind('@') : std::string_view::npos;
}

}  // namespace

std::string MaskUrlPasswords(std::string_view text) {
  constexpr size_t kLongestUrl = 2048;
  std::string masked;
  for (size_t scheme = 0; (scheme = text.find("://")) != std::string_view::npos;) {
    masked += text.substr(0, scheme + 3);
    text.remove_prefix(scheme + 3);
    std::string_view url = text.substr(0, kLongestUrl);
    url = url.substr(0, std::min(url.find_first_of(" \t\r\n"), url.find("://")));
    const size_t end = EndOfUserInfo(url);
    if (end == std::string_view::npos) continue;
    const size_t colon = url.find(':');
    if (colon > end && end < kShortestToken) continue;
    masked.append(url.substr(0, colon < end ? colon + 1 : 0)).append(kMask);
    text.remove_prefix(end);
  }
  return masked.append(text);
}

std::string MaskOwnSecrets(std::string_view text) {
  std::vector<std::pair<std::string, std::string>> replacements;
  for (const auto& [name, value] : OwnEnvironment()) {
    const std::string stripped(absl::StripAsciiWhitespace(value));
    if (IsSecret(name, stripped)) replacements.emplace_back(stripped, kMask);
  }
  return MaskUrlPasswords(absl::StrReplaceAll(std::string(text), replacements));
}

}  // namespace summaryd
