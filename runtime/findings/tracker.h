#pragma once

#include <array>
#include <atomic>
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
  double value = 0;  // A scalar's value, or a tensor's largest finite magnitude.
  bool scalar = false;
  uint64_t order = 0;  // Its place in LoggingOrder, if it was computed earlier than now.
};

// Numbers the checks and the bad values of this process in execution order. The numbers start from
// the clock, so those of a restarted daemon follow those that it stored.
class LoggingOrder {
 public:
  static uint64_t Latest() { return latest.load(std::memory_order_relaxed); }
  // Takes `count` numbers, and returns the first.
  static uint64_t Next(uint64_t count = 1) { return latest.fetch_add(count) + 1; }

 private:
  static std::atomic<uint64_t> latest;
};

// When a tag was finite.
struct FiniteMoment {
  uint64_t after_order = 0;  // LoggingOrder::Latest() at that time.
  double unix_seconds = 0;
};

// What Track() needs to notice that a bad tag's steps start again, as in the next fold or after a
// rollback to a checkpoint.
struct StepHistory {
  std::optional<int64_t> first;
  int64_t last_bad = 0;
  int64_t highest = 0;  // From the latest bad value on.
  int64_t last_bad_before_restart = 0;
  uint32_t restarts = 0;
  uint8_t bad_restarts = 0;  // Those whose first value was bad.
  // The latest finite values in a row that went over earlier steps, and how many make a restart.
  uint8_t values_back = 0;
  uint8_t values_needed = 0;
  bool left_bad = false;           // The value before those was bad.
  bool has_restarted_bad = false;  // Its steps started again with no finite value since.
  bool has_restarted = false;  // The tag has recovered by a restart, and has not been bad since.
};

// What Track() remembers of one tag. The caller keeps it beside its own data on that
// tag, so that a logging call needs one look-up.
struct TagHealth {
  uint64_t occurrences = 0;  // Bad values since the tag was last healthy.
  uint64_t finite_values = 0;
  FiniteMoment last_finite;
  FiniteMoment finite_step_before;  // Of the last finite value at an earlier step.
  std::array<Sample, 8> recent;     // A ring, indexed by finite_values.

  // By the set of kinds, as in a Finding. Empty until the tag first goes bad.
  std::vector<Streak> streaks;
  std::array<uint8_t, 7> longest_streaks{};
  uint64_t finite_streak = 0;
  uint64_t milder_streak = 0;  // Bad values in a row that lacked a kind which the tag held before.
  double last_bad_unix_seconds = 0;
  double last_worst_unix_seconds = 0;
  double reported_unix_seconds = 0;
  uint32_t attempt = 0;  // The attempt in which the tag went bad.
  uint8_t kinds_seen = 0;
  uint8_t recoveries = 0;  // How often its time to recover has doubled.
  bool began_with_inf = false;
  uint32_t ended_streaks = 0;
  uint64_t longest_ended_streak = 0;  // Since the tag was last healthy.
  StepHistory steps;
};

// A tag is healthy again after this many finite values in a row, over at least this long. The time
// doubles with each recovery, up to about three weeks.
inline constexpr uint64_t kRecoveryValues = 10;
inline constexpr double kRecoverySeconds = 30;
inline constexpr uint8_t kMaxDoublings = 16;
// A tag that goes bad after this many recoveries is flapping. It must then stay finite for twice as
// long as it just did, so that it stops notifying whatever its period.
inline constexpr uint8_t kRecoveriesBeforeFlapping = 2;
// Trouble that returns within this time of a recovery is a relapse, and no new start.
inline constexpr double kRelapseSeconds = 15 * 60;
// A tag that stays bad is reported at least this often, so that a new rule gets to see it.
inline constexpr double kReminderSeconds = 60;
// Streaks are reported exactly up to this length, for rules that ask for N bad values in a row.
inline constexpr uint64_t kMaxStreak = 100;

// Adds a value to the tag's health, and returns a finding if the value is worth one. A million NaN
// steps make a few hundred findings. `attempt` is the writer's present one.
//
// A finding is marked `restarted` if the tag's earlier trouble does not account for it. Either the
// tag has recovered because its steps started again, or it was flapping and now stays bad.
std::optional<Finding> Track(TagHealth& tag, const Reading& reading, int64_t step,
                             double unix_seconds, uint32_t attempt = 0);

// The fast path of Track(), for a finite value of a healthy tag that is not its first.
inline void TrackFinite(TagHealth& tag, int64_t step, double value, double unix_seconds,
                        uint64_t order = LoggingOrder::Latest()) {
  if (tag.recent[(tag.finite_values - 1) % tag.recent.size()].step != step) {
    tag.finite_step_before = tag.last_finite;
  }
  tag.last_finite = {.after_order = order, .unix_seconds = unix_seconds};
  tag.recent[tag.finite_values++ % tag.recent.size()] = {.step = step, .value = value};
}

// For the end of a stream, when no more time will pass: returns the recovery of a tag that has had
// enough finite values.
std::optional<Finding> RecoverIfFinite(TagHealth& tag);

// The tag's last finite values, oldest first.
std::vector<Sample> RecentValues(const TagHealth& tag);

}  // namespace summaryd
