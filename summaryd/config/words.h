// The small languages of config files and command lines: keywords, durations and globs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/config/config.h"

namespace summaryd {

// A keyword's place in its list is the value of its enumerator.
using Keywords = std::span<const std::string_view>;
Keywords ReasonWords();
Keywords SeverityWords();
Keywords StateWords();
Keywords ReceiverTypeWords();

// "unknown" for a value from a later release.
std::string WordOf(Reason reason);
std::string WordOf(Severity severity);
std::string WordOf(v1::Incident::State state);
std::string WordOf(Receiver::Type type);

// The place of `word`, in any letter case. The error calls it a `what`, and suggests another.
absl::StatusOr<int> ParseKeyword(std::string_view word, Keywords known, std::string_view what);

// `did you mean "x"?` if one of `known` is close to `word`, and otherwise a list of them.
std::string Suggest(std::string_view word, Keywords known);

// Such as "500ms", "1h30m", "2 hours" or "1.5d".
absl::StatusOr<Duration> ParseDuration(std::string_view text);
// To two units at most: "1h30m".
std::string FormatDuration(Duration duration);

// * matches any characters, ? matches one, and the rest is literal.
bool GlobMatches(std::string_view glob, std::string_view text);
// True if there are no globs.
template <typename Globs>
bool AnyGlobMatches(const Globs& globs, std::string_view text) {
  for (const std::string& glob : globs) {
    if (GlobMatches(glob, text)) return true;
  }
  return globs.empty();
}

}  // namespace summaryd
