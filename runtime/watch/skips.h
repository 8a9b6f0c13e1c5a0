#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/watch/ended_step.h"
#include "runtime/watch/trace.h"

namespace summaryd {

// This many skipped updates in a row have stalled the job.
inline constexpr int kMaxSkips = 30;

// Counts the updates that were skipped in a row, and makes the findings that tell of a stall.
class SkipStreak {
 public:
  bool has_cause() const { return stall_.has_value(); }
  bool is_one_short_of_a_stall() const { return length_ == kMaxSkips - 1; }
  bool has_stalled() const { return length_ == kMaxSkips; }

  // Sets what the streak is put down to. The stall keeps the step and the time of the first cause.
  void SetCause(TaggedFinding cause);
  // Counts a skip, which must have a cause. If this skip makes the streak a stall, returns the
  // finding for the caller to complete and report.
  TaggedFinding* Extend();
  // For an update that was made. Reports the end of a stall.
  void End(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out);

 private:
  int length_ = 0;  // At most kMaxSkips.
  std::optional<TaggedFinding> stall_;
};

// Follows the updates that a loss scaler skips.
class ScalerSkips {
 public:
  bool is_one_short_of_a_stall() const { return streak_.is_one_short_of_a_stall(); }

  // For a step that the scaler skipped because of `cause`, whose site has that name.
  void Skipped(const EndedStep& step, const Check& cause, const std::string& name,
               SaveEvidence save_evidence, std::vector<TaggedFinding>& out);
  // For any other step under the scaler.
  void NotSkipped(const EndedStep& step, std::vector<TaggedFinding>& out);

 private:
  std::optional<double> scale_;
  SkipStreak streak_;
};

// Follows the updates that the watch itself drops. Its findings count them, and tell of a stall.
class SkipCounter {
 public:
  // For a step that dropped an update. `cause` is where its damage began, if that is known, and in
  // any case has the step, the time and the attempt.
  void Dropped(const Skips& skips, const TaggedFinding& cause, std::vector<TaggedFinding>& out);
  // For a step whose updates were all made.
  void Updated(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out);
  // Reports the count that it has held back.
  void Report(std::vector<TaggedFinding>& out);

 private:
  TaggedFinding unreported_;
  uint64_t reports_ = 0;
  double reported_unix_seconds_ = 0;
  SkipStreak streak_;
};

}  // namespace summaryd
