#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/config/config.h"

namespace summaryd {

// Each problem is one line that starts "<file>:<line>: ", and holds no secret.
struct LoadedConfig {
  Config config;  // The defaults, if there are errors.
  std::vector<std::string> errors;
  // Environment variables that are not set. Their receivers are `unusable`; the rest works.
  std::vector<std::string> unset;
  // Rules that can never match, and globs that look like something else.
  std::vector<std::string> warnings;
  // With these, ParseConfig() gives the same config again. They are secret.
  std::string text;
  Environment used_variables;
};

// `path` names the file in problems, and its folder anchors relative paths.
LoadedConfig ParseConfig(std::string_view text, const std::string& path,
                         const Environment& environment = OwnEnvironment());
LoadedConfig LoadConfig(const std::string& path, const Environment& environment = OwnEnvironment());

// Adds the receiver for --webhook or SUMMARYD_WEBHOOK, unless `url` is empty or has one. A URL
// of Slack or Discord gets that service's format.
void AddDefaultWebhook(const std::string& url, Config& config);

}  // namespace summaryd
