#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// What was learned of one logged value.
struct Reading {
  static Reading Of(double scalar) {
    return {.counts = CountsOf(scalar), .value = scalar, .scalar = true};
  }
  static Reading Of(const Stats& tensor) {
    return {.counts = tensor.counts, .value = tensor.magnitude(), .scalar = false};
  }

  Counts counts;
  double value = 0;  // A scalar's own, or a tensor's largest finite magnitude.
  bool scalar = false;
};

// What a FindingTracker remembers of one tag. The caller keeps it beside its own data on that
// tag, so that a logging call needs one look-up.
struct TagHealth {
  uint64_t occurrences = 0;  // Bad values since the tag was last healthy.
  uint64_t finite_values = 0;
  uint64_t onset_seen = 0;        // The tracker's count of onsets at this tag's last finite value.
  int64_t first_finite_step = 0;  // Since that onset.
  double finite_unix_seconds = 0;
  std::array<Sample, 8> recent;  // A ring, indexed by finite_values.

  // By the set of kinds, as in a Finding. Empty until the tag first goes bad.
  std::vector<Streak> streaks;
  std::array<uint8_t, 7> longest_streaks{};
  uint64_t finite_steps_since_onset = 0;
  uint64_t finite_streak = 0;
  uint64_t milder_streak = 0;  // Values since one last held every kind that was seen.
  double last_bad_unix_seconds = 0;
  double last_worst_unix_seconds = 0;
  double reported_unix_seconds = 0;
  uint8_t kinds_seen = 0;
  uint8_t recoveries = 0;
};

// Decides which of a writer's values are worth a finding, so that a million NaN steps make a few
// hundred. Not thread-safe.
class FindingTracker {
 public:
  // A tag is healthy again after this many finite values in a row, over at least this long. The
  // time doubles with each relapse, so that a flapping tag does not keep notifying.
  static constexpr uint64_t kRecoveryValues = 10;
  static constexpr double kRecoverySeconds = 30;
  // Trouble that returns within this time of a recovery is a relapse, and no new start.
  static constexpr double kRelapseSeconds = 15 * 60;
  // A tag that stays bad is reported at least this often, so that a new rule gets to see it.
  static constexpr double kReminderSeconds = 60;
  // Streaks are reported exactly up to here, for rules that ask for N bad values in a row.
  static constexpr uint64_t kMaxStreak = 100;

  std::optional<Finding> Observe(TagHealth& tag, const Reading& reading, int64_t step,
                                 double unix_seconds) {
    if (reading.counts.nonfinite() > 0) return ObserveBad(tag, reading, step, unix_seconds);
    NoteFinite(tag, step, reading.value, unix_seconds);
    if (tag.occurrences == 0) return std::nullopt;
    return ObserveRespite(tag, unix_seconds);
  }

  // All that Observe() does with a finite value of a tag that has no occurrences.
  void NoteFinite(TagHealth& tag, int64_t step, double value, double unix_seconds) const {
    tag.finite_unix_seconds = unix_seconds;
    tag.recent[tag.finite_values++ % tag.recent.size()] = {.step = step, .value = value};
    if (tag.onset_seen != onsets_) {
      tag.onset_seen = onsets_;
      tag.first_finite_step = step;
    }
  }

  // For the end of a stream, when no more time will pass: the recovery of a tag that has enough
  // finite values behind it.
  static std::optional<Finding> Settle(TagHealth& tag);

 private:
  std::optional<Finding> ObserveBad(TagHealth& tag, const Reading& reading, int64_t step,
                                    double unix_seconds);
  static std::optional<Finding> ObserveRespite(TagHealth& tag, double unix_seconds);
  // Each returns whether that is worth a finding.
  static bool ExtendStreaks(TagHealth& tag, unsigned kinds, int64_t step, double unix_seconds);
  static bool Recede(TagHealth& tag, unsigned kinds, double unix_seconds);
  uint64_t FiniteStepsSinceOnset(const TagHealth& tag) const;

  uint64_t onsets_ = 0;  // How often a healthy tag has gone bad.
};

// The tag's last finite values, oldest first.
std::vector<Sample> RecentValues(const TagHealth& tag);

}  // namespace summaryd
