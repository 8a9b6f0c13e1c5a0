#include "runtime/base/credentials.h"

#include <algorithm>
#include <climits>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {

absl::StatusOr<Credentials> ReadCredentials(const std::string& path) {
  const auto bad = [&](const std::string& why) {
    return absl::UnauthenticatedError(
        absl::StrFormat("the credentials file %s %s", Printable(path, 600), why));
  };
  const absl::StatusOr<std::string> text = ReadSmallFile(path, kMiB);
  if (!text.ok()) return bad("cannot be used: " + MessageOf(text.status()));
  if (text->starts_with("\xFF\xFE") || text->starts_with("\xFE\xFF"))
    return bad("was saved as UTF-16; copy it again as it is");
  const auto json = nlohmann::json::parse(*text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return bad("is not the JSON that `summaryd token` makes");
  const auto field = [&](const char* key) {
    const auto found = json.find(key);
    return found != json.end() && found->is_string() ? found->get<std::string>() : "";
  };
  Credentials credentials = {.address = field("address"),
                             .token = field("token"),
                             .server_name = field("server_name"),
                             .trusted = field("trusted")};
  // gRPC aborts on metadata that is not printable.
  for (const auto& [key, word] :
       {std::pair("token", credentials.token), std::pair("server_name", credentials.server_name)}) {
    if (word.empty() || word.size() > 255 || !std::ranges::all_of(word, absl::ascii_isgraph))
      return bad(absl::StrFormat("has no valid \"%s\"", key));
  }
  if (!CheckAddress(credentials.address).ok()) return bad("has no valid \"address\"");
  return credentials;
}

std::string FormatCredentials(const Credentials& credentials) {
  const nlohmann::json json = {{"address", credentials.address},
                               {"token", credentials.token},
                               {"server_name", credentials.server_name},
                               {"trusted", credentials.trusted}};
  return json.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string CredentialsFromEnvironment() {
  const std::optional<std::string> path = GetEnv("SUMMARYD_CREDENTIALS");
  std::error_code ignored;
  return path ? std::filesystem::absolute(*path, ignored).string().substr(0, PATH_MAX) : "";
}

}  // namespace summaryd
