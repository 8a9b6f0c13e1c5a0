#include "runtime/findings/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace summaryd {
namespace {

// Not a kind of value: the tag was bad in a way that "Inf from the start" does not excuse.
constexpr unsigned kUnexcused = 8;

}  // namespace

std::vector<Sample> RecentValues(const TagHealth& tag) {
  std::vector<Sample> values;
  const uint64_t count = std::min<uint64_t>(tag.finite_values, tag.recent.size());
  for (uint64_t i = tag.finite_values - count; i < tag.finite_values; ++i) {
    values.push_back(tag.recent[i % tag.recent.size()]);
  }
  return values;
}

uint64_t FindingTracker::FiniteStepsSinceOnset(const TagHealth& tag) const {
  const int64_t last = tag.recent[(tag.finite_values - 1) % tag.recent.size()].step;
  if (onsets_ == 0 || tag.onset_seen != onsets_ || last <= tag.first_finite_step) return 0;
  return static_cast<uint64_t>(last) - static_cast<uint64_t>(tag.first_finite_step);
}

std::optional<Finding> FindingTracker::ObserveBad(TagHealth& tag, const Reading& reading,
                                                  int64_t step, double unix_seconds) {
  if (tag.bad_streak++ == 0) {
    tag.streak_start_step = step;
    tag.finite_steps_since_onset = FiniteStepsSinceOnset(tag);
  }
  if (tag.occurrences++ == 0) ++onsets_;
  const bool inf_from_start = reading.scalar && reading.counts.nan == 0 && tag.finite_values == 0 &&
                              (tag.kinds_seen & kUnexcused) == 0;
  const unsigned kinds = reading.counts.kinds() | (inf_from_start ? 0 : kUnexcused);
  const bool new_kind = (kinds & ~unsigned{tag.kinds_seen}) != 0;
  const bool longest = tag.bad_streak > tag.longest_bad_streak;
  if (longest || new_kind) tag.longest_bad_streak = tag.bad_streak;
  tag.kinds_seen |= kinds;
  tag.finite_streak = 0;
  tag.last_bad_unix_seconds = unix_seconds;
  const bool wanted =
      new_kind || (longest && tag.bad_streak <= kMaxStreak) || std::has_single_bit(tag.occurrences);
  if (!wanted) return std::nullopt;
  return Finding{.counts = reading.counts,
                 .occurrences = tag.occurrences,
                 .inf_from_start = inf_from_start,
                 .finite_steps_since_onset = tag.finite_steps_since_onset,
                 .streak = tag.bad_streak,
                 .streak_start_step = tag.streak_start_step,
                 .recent = RecentValues(tag)};
}

std::optional<Finding> FindingTracker::ObserveRespite(TagHealth& tag, double unix_seconds) {
  ++tag.finite_streak;
  tag.bad_streak = 0;
  const double hold_seconds = std::ldexp(kRecoverySeconds, tag.recoveries);
  if (unix_seconds - tag.last_bad_unix_seconds < hold_seconds) return std::nullopt;
  return Settle(tag);
}

std::optional<Finding> FindingTracker::Settle(TagHealth& tag) {
  if (tag.occurrences == 0 || tag.finite_streak < kRecoveryValues) return std::nullopt;
  Finding finding;
  finding.occurrences = std::exchange(tag.occurrences, 0);
  finding.recovered = true;
  tag.kinds_seen = 0;
  ++tag.recoveries;
  return finding;
}

}  // namespace summaryd
