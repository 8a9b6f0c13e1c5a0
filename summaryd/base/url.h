#pragma once

#include <optional>
#include <string>

namespace summaryd {

// A part that the URL lacks is empty.
struct Url {
  std::string scheme;  // In lower case.
  std::string user;
  std::string password;
  std::string host;
  std::string path;
  std::string query;
};

std::optional<Url> ParseUrl(const std::string& text);
// Takes http:// and https:// alone.
std::optional<Url> ParseHttpUrl(const std::string& text);

}  // namespace summaryd
