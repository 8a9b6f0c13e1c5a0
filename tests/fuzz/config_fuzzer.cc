// Config files, and the globs and durations in them.
#include "runtime/base/text.h"
#include "summaryd/config/config_file.h"
#include "summaryd/config/words.h"
#include "tests/fuzz/fuzzing.h"

namespace summaryd {

void Fuzz(std::string_view input) {
  const LoadedConfig loaded = ParseConfig(input, "f");
  Require(loaded.errors.empty() || loaded.config == Config());
  for (const std::string& error : loaded.errors) {
    Require(error.starts_with("f:") && IsUtf8(error) && error.find('\n') == std::string::npos);
  }
  if (const auto duration = ParseDuration(input); duration.ok()) {
    Require(ParseDuration(FormatDuration(*duration)).ok());
  }
  Require(GlobMatches("*", input) && (!IsUtf8(input) || GlobMatches(input, input)));
}

}  // namespace summaryd
