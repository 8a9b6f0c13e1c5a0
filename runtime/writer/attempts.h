// Counts a process's attempts at a run, as when a notebook runs its cell again.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "runtime/base/checksum.h"

namespace summaryd {

// The last step of each tag, by the hash of the tag. Watches count as one tag, kWatchSteps.
using LastSteps = absl::flat_hash_map<uint64_t, int64_t>;
inline constexpr uint64_t kWatchSteps = 0;

// What the writers of one run share in a process. Every rank runs the same program, so every rank
// arrives at the same numbers.
struct Attempts {
  uint32_t current = 0;
  LastSteps last_steps;  // Open writers add their tags only when they are asked to.
};

// What had been logged to the run when a writer or a watch was made.
class StartingPoint {
 public:
  StartingPoint() = default;
  explicit StartingPoint(Attempts attempts) : before_(std::move(attempts)) {}

  // Takes the first step of a tag of the new writer or watch. If the tag had reached that step
  // before, a new attempt starts. Writers and watches that were made together start only one
  // attempt.
  void NoteFirstStep(uint64_t tag_hash, int64_t step, Attempts& attempts) const {
    const auto last = before_.last_steps.find(tag_hash);
    if (last == before_.last_steps.end() || step > last->second) return;
    if (attempts.current == before_.current)
      attempts = {.current = before_.current + 1, .last_steps = {}};
  }

 private:
  Attempts before_;
};

}  // namespace summaryd
