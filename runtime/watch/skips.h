#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// This many skipped updates in a row have stalled the job.
inline constexpr int kMaxSkips = 30;

// Makes the findings that count the updates which a watch has dropped, and that tell of a stall.
class SkipCounter {
 public:
  // For a step that dropped an update. `cause` is where its damage began, if that is known, and in
  // any case has the step, the time and the attempt.
  void Dropped(const Skips& skips, const TaggedFinding& cause, std::vector<TaggedFinding>& out);
  // For a step whose updates were all made.
  void Updated(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out);
  // Reports what it has held back.
  void Report(std::vector<TaggedFinding>& out);

 private:
  TaggedFinding unreported_;
  uint64_t reports_ = 0;
  double reported_unix_seconds_ = 0;
  int in_a_row_ = 0;
  TaggedFinding stall_;
};

}  // namespace summaryd
