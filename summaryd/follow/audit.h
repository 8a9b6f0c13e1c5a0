// One pass over a source, for `summaryd check`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/numerics/stats.h"
#include "summaryd/follow/source.h"

namespace summaryd {

struct Audit {
  // A tag's earliest value that is not finite.
  struct Onset {
    std::string run;
    std::string tag;
    int64_t step = 0;
    Counts counts;
    std::string file;
  };
  struct Error {
    std::string file;  // Empty if it is about a folder.
    std::optional<uint64_t> offset;
    std::string what;
  };

  uint64_t files = 0;
  uint64_t values = 0;
  std::vector<Onset> onsets;  // By run, and in it by step and then in the order of writing.
  std::vector<std::string> other_files;  // They are named like event files, but are none.
  std::vector<Error> errors;             // At most 10 for a file.
};

// Its memory grows with the tags, and not with their values.
absl::StatusOr<Audit> AuditSource(Source& source);

}  // namespace summaryd
