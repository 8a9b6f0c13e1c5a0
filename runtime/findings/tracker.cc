#include "runtime/findings/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace summaryd {
namespace {

// Not a kind of value: the tag was bad in a way that "Inf from the start" does not excuse.
constexpr unsigned kUnexcused = 8;
constexpr int kMaxDoublings = 7;  // About an hour.

double HoldSeconds(const TagHealth& tag) {
  return std::ldexp(FindingTracker::kRecoverySeconds, tag.recoveries);
}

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

bool FindingTracker::ExtendStreaks(TagHealth& tag, unsigned kinds, int64_t step,
                                   double unix_seconds) {
  tag.streaks.resize(tag.longest_streaks.size());
  bool longer = false;
  for (unsigned set = 1; set <= tag.streaks.size(); ++set) {
    Streak& streak = tag.streaks[set - 1];
    if ((kinds & set) == 0) {
      streak = {};
      continue;
    }
    if (streak.length++ == 0)
      streak = {.length = 1, .start_step = step, .start_unix_seconds = unix_seconds};
    if (streak.length > tag.longest_streaks[set - 1] && streak.length <= kMaxStreak) {
      tag.longest_streaks[set - 1] = streak.length;
      longer = true;
    }
  }
  return longer;
}

// A mask that once held a NaN is never finite, and would otherwise keep that incident open.
bool FindingTracker::Recede(TagHealth& tag, unsigned kinds, double unix_seconds) {
  if ((tag.kinds_seen & ~kinds & ~kUnexcused) == 0) {
    tag.milder_streak = 0;
    tag.last_worst_unix_seconds = unix_seconds;
    return false;
  }
  if (++tag.milder_streak < kRecoveryValues ||
      unix_seconds - tag.last_worst_unix_seconds < HoldSeconds(tag)) {
    return false;
  }
  tag.kinds_seen = kinds;
  tag.recoveries = std::min(tag.recoveries + 1, kMaxDoublings);
  for (unsigned set = 1; set <= tag.longest_streaks.size(); ++set) {
    if ((kinds & set) == 0) tag.longest_streaks[set - 1] = 0;
  }
  return true;
}

std::optional<Finding> FindingTracker::ObserveBad(TagHealth& tag, const Reading& reading,
                                                  int64_t step, double unix_seconds) {
  if (tag.occurrences == 0 || tag.finite_streak > 0) {
    tag.finite_steps_since_onset = FiniteStepsSinceOnset(tag);
  }
  if (tag.occurrences++ == 0) {
    ++onsets_;
    if (unix_seconds - tag.last_bad_unix_seconds > HoldSeconds(tag) + kRelapseSeconds)
      tag.recoveries = 0;
  }
  const bool inf_from_start = reading.scalar && reading.counts.nan == 0 && tag.finite_values == 0 &&
                              (tag.kinds_seen & kUnexcused) == 0;
  const unsigned kinds = reading.counts.kinds() | (inf_from_start ? 0 : kUnexcused);
  const bool new_kind = (kinds & ~unsigned{tag.kinds_seen}) != 0;
  if (new_kind) tag.last_worst_unix_seconds = unix_seconds;
  tag.kinds_seen |= kinds;
  const bool longer = ExtendStreaks(tag, kinds, step, unix_seconds);
  const bool receded = Recede(tag, kinds, unix_seconds);
  tag.finite_streak = 0;
  tag.last_bad_unix_seconds = unix_seconds;
  if (!new_kind && !longer && !receded && !std::has_single_bit(tag.occurrences) &&
      unix_seconds - tag.reported_unix_seconds < kReminderSeconds) {
    return std::nullopt;
  }
  tag.reported_unix_seconds = unix_seconds;
  Finding finding;
  finding.counts = reading.counts;
  finding.occurrences = tag.occurrences;
  finding.inf_from_start = inf_from_start;
  finding.finite_steps_since_onset = tag.finite_steps_since_onset;
  finding.streaks = tag.streaks;
  finding.finite_unix_seconds = tag.finite_unix_seconds;
  finding.recent = RecentValues(tag);
  finding.receded = receded;
  return finding;
}

std::optional<Finding> FindingTracker::ObserveRespite(TagHealth& tag, double unix_seconds) {
  if (tag.finite_streak++ == 0) tag.streaks.clear();
  if (unix_seconds - tag.last_bad_unix_seconds < HoldSeconds(tag)) return std::nullopt;
  return Settle(tag);
}

std::optional<Finding> FindingTracker::Settle(TagHealth& tag) {
  if (tag.occurrences == 0 || tag.finite_streak < kRecoveryValues) return std::nullopt;
  Finding finding;
  finding.occurrences = std::exchange(tag.occurrences, 0);
  finding.recovered = true;
  tag.kinds_seen = 0;
  tag.longest_streaks = {};
  tag.recoveries = std::min(tag.recoveries + 1, kMaxDoublings);
  return finding;
}

}  // namespace summaryd
