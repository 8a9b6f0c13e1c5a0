#pragma once

#include <bitset>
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

// Tells when a high share of the recent updates was dropped, and when that share has fallen.
class SkipShare {
 public:
  void Dropped(const Skips& skips, uint32_t attempt);
  // Returns a finding if the share has become high, or low again. Only an update that was made can
  // bring that news, so that a streak is left to become a stall.
  std::optional<TaggedFinding> Updated(int64_t step, double unix_seconds);
  // Forgets the skips so far, unless their share has been reported.
  void ForgetIfUnreported();

 private:
  static constexpr uint32_t kUpdates = 100;

  void Add(bool for_damage, bool for_spike);

  // The latest update is the lowest bit. No update is in both.
  std::bitset<kUpdates> for_damage_;
  std::bitset<kUpdates> for_spikes_;
  uint32_t updates_ = 0;  // At most kUpdates.
  uint32_t attempt_ = 0;
  std::optional<TaggedFinding> reported_;
};

// Follows the updates that the watch itself drops. Its findings count them, and tell of a stall and
// of a high share.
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
  SkipShare share_;
};

}  // namespace summaryd
