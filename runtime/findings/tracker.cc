#include "runtime/findings/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "runtime/base/clock.h"

namespace summaryd {
namespace {

// An extra bit in `kinds_seen`: the tag has held more than an Inf that it had from the start.
constexpr unsigned kUnexcused = 8;
constexpr int kMaxDoublings = 7;  // About an hour.

double HoldSeconds(const TagHealth& tag) { return std::ldexp(kRecoverySeconds, tag.recoveries); }

// `start` describes the present value. Returns whether a streak is now the tag's longest.
bool ExtendStreaks(TagHealth& tag, unsigned kinds, const Streak& start) {
  tag.streaks.resize(tag.longest_streaks.size());
  bool longer = false;
  for (unsigned set = 1; set <= tag.streaks.size(); ++set) {
    Streak& streak = tag.streaks[set - 1];
    if ((kinds & set) == 0) {
      streak = {};
      continue;
    }
    if (streak.length++ == 0) streak = start;
    if (streak.length > tag.longest_streaks[set - 1] && streak.length <= kMaxStreak) {
      tag.longest_streaks[set - 1] = streak.length;
      longer = true;
    }
  }
  return longer;
}

// Returns whether the tag has long been free of a kind of value that it once held. A mask that once
// held a NaN is never finite, and would otherwise keep the NaN's incident open.
bool Recede(TagHealth& tag, unsigned kinds, double unix_seconds) {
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

std::optional<Finding> TrackBad(TagHealth& tag, const Reading& reading, int64_t step,
                                double unix_seconds, uint32_t attempt) {
  const uint64_t order = reading.order != 0 ? reading.order : LoggingOrder::Next();
  if (tag.occurrences++ == 0) {
    tag.attempt = attempt;
    if (unix_seconds - tag.last_bad_unix_seconds > HoldSeconds(tag) + kRelapseSeconds)
      tag.recoveries = 0;
  }
  const bool inf_from_start = reading.scalar && reading.counts.nan == 0 && tag.finite_values == 0 &&
                              (tag.kinds_seen & kUnexcused) == 0;
  const unsigned kinds = reading.counts.kinds() | (inf_from_start ? 0 : kUnexcused);
  const bool new_kind = (kinds & ~unsigned{tag.kinds_seen}) != 0;
  if (new_kind) tag.last_worst_unix_seconds = unix_seconds;
  tag.kinds_seen |= kinds;
  const bool longer = ExtendStreaks(
      tag, kinds,
      {.length = 1, .start_step = step, .start_unix_seconds = unix_seconds, .start_order = order});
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
  finding.timing = {.order = order,
                    .finite_after_order = tag.finite_step_before.after_order,
                    .finite_after_unix_seconds = tag.finite_step_before.unix_seconds};
  finding.attempt = tag.attempt;
  finding.streaks = tag.streaks;
  finding.finite_unix_seconds = tag.last_finite.unix_seconds;
  finding.recent = RecentValues(tag);
  finding.receded = receded;
  return finding;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): reading the clock cannot throw
std::atomic<uint64_t> LoggingOrder::latest = static_cast<uint64_t>(UnixSeconds() * 1e9);

std::vector<Sample> RecentValues(const TagHealth& tag) {
  std::vector<Sample> values;
  const uint64_t count = std::min<uint64_t>(tag.finite_values, tag.recent.size());
  for (uint64_t i = tag.finite_values - count; i < tag.finite_values; ++i) {
    values.push_back(tag.recent[i % tag.recent.size()]);
  }
  return values;
}

std::optional<Finding> Track(TagHealth& tag, const Reading& reading, int64_t step,
                             double unix_seconds, uint32_t attempt) {
  if (reading.counts.nonfinite() > 0) return TrackBad(tag, reading, step, unix_seconds, attempt);
  TrackFinite(tag, step, reading.value, unix_seconds,
              reading.order != 0 ? reading.order : LoggingOrder::Latest());
  if (tag.occurrences == 0) return std::nullopt;
  if (tag.finite_streak++ == 0) tag.streaks.clear();
  if (unix_seconds - tag.last_bad_unix_seconds < HoldSeconds(tag)) return std::nullopt;
  return RecoverIfFinite(tag);
}

std::optional<Finding> RecoverIfFinite(TagHealth& tag) {
  if (tag.occurrences == 0 || tag.finite_streak < kRecoveryValues) return std::nullopt;
  Finding finding;
  finding.occurrences = std::exchange(tag.occurrences, 0);
  finding.recovered = true;
  finding.attempt = tag.attempt;
  tag.kinds_seen = 0;
  tag.longest_streaks = {};
  tag.recoveries = std::min(tag.recoveries + 1, kMaxDoublings);
  return finding;
}

}  // namespace summaryd
