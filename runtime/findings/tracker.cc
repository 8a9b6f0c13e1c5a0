#include "runtime/findings/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

#include "runtime/base/clock.h"

namespace summaryd {
namespace {

// An extra bit in `kinds_seen`: the tag has held more than an Inf that it had from the start.
constexpr unsigned kUnexcused = 8;
constexpr uint8_t kMostBadRestarts = 4;
// A tag that stays healthy for this long after a recovery starts with a clean record.
constexpr double kForgetSeconds = 7 * 86400;

double HoldSeconds(const TagHealth& tag) { return std::ldexp(kRecoverySeconds, tag.recoveries); }

void DoubleHold(TagHealth& tag) {
  if (tag.recoveries < kMaxDoublings) ++tag.recoveries;
}

// Sets the time to recover for a healthy tag that goes bad `gap_seconds` after it last did.
void FitHold(TagHealth& tag, double gap_seconds) {
  if (gap_seconds > HoldSeconds(tag) + kForgetSeconds) tag.recoveries = 0;
  if (tag.recoveries < kRecoveriesBeforeFlapping) return;
  while (tag.recoveries < kMaxDoublings && HoldSeconds(tag) < 2 * gap_seconds) ++tag.recoveries;
}

// Whether a flapping tag's streak has just become far longer than its earlier ones.
bool OutlastsItsFlaps(const TagHealth& tag) {
  return tag.ended_streaks > kRecoveriesBeforeFlapping && tag.longest_ended_streak > 0 &&
         tag.streaks.back().length == 2 * (tag.longest_ended_streak + 1);
}

void EndStreaks(TagHealth& tag) {
  if (tag.streaks.empty()) return;
  ++tag.ended_streaks;
  tag.longest_ended_streak = std::max(tag.longest_ended_streak, tag.streaks.back().length);
  tag.streaks.clear();
}

int64_t LastFiniteStep(const TagHealth& tag) {
  return tag.recent[(tag.finite_values - 1) % tag.recent.size()].step;
}

// The tag's step has gone back. Returns how many finite values it takes to call that a restart.
// Threads that share a tag log a little out of order, so one value is enough only at the tag's
// first step, or from a watch or a tap, which has an order number.
uint8_t ValuesForARestart(const TagHealth& tag, const Reading& reading, int64_t step) {
  if (step <= tag.steps.first || reading.order != 0) return 1;
  const std::vector<Sample> recent = RecentValues(tag);
  const bool was_rising =
      std::ranges::adjacent_find(recent, std::greater_equal(), &Sample::step) == recent.end();
  return was_rising && std::ranges::count(recent, step, &Sample::step) > 0 ? 2 : tag.recent.size();
}

// Takes a finite value of a bad tag, before the tag has it. Returns whether the value shows that
// the steps have started again.
bool FollowSteps(TagHealth& tag, const Reading& reading, int64_t step) {
  StepHistory& steps = tag.steps;
  if (steps.values_back > 0 && step >= LastFiniteStep(tag) && step <= steps.highest) {
    if (step > LastFiniteStep(tag)) ++steps.values_back;
  } else if (step < steps.highest ||
             (step == steps.first && !tag.streaks.empty() && tag.finite_values == 0)) {
    steps.values_back = 1;
    steps.values_needed = ValuesForARestart(tag, reading, step);
    steps.left_bad = tag.finite_streak == 0;
  } else {
    steps.values_back = 0;
    steps.highest = step;
  }
  return steps.values_back > 0 && steps.values_back >= steps.values_needed;
}

Finding MarkHealthy(TagHealth& tag) {
  Finding finding;
  finding.occurrences = std::exchange(tag.occurrences, 0);
  finding.recovered = true;
  finding.attempt = tag.attempt;
  tag.kinds_seen = 0;
  tag.longest_streaks = {};
  tag.longest_ended_streak = 0;
  return finding;
}

void KeepLastValues(TagHealth& tag, size_t count) {
  const std::vector<Sample> values = RecentValues(tag);
  tag.finite_values = std::min(count, values.size());
  std::ranges::copy(std::span(values).last(tag.finite_values), tag.recent.begin());
}

// Returns the recovery of a tag whose steps have started again. Epochs may restart their steps just
// as folds do, so a tag recovers this way only a few times. It gets the fewest if its trouble looks
// like one bad batch in each epoch.
std::optional<Finding> Restart(TagHealth& tag, int64_t step) {
  constexpr uint32_t kAfterDivergence = 10;
  constexpr uint32_t kAfterBadLastStep = 4;
  constexpr uint32_t kAfterBadBatch = 2;
  StepHistory& steps = tag.steps;
  KeepLastValues(tag, std::exchange(steps.values_back, 0));
  steps.highest = step;
  const bool is_same_step =
      std::exchange(steps.last_bad_before_restart, steps.last_bad) == steps.last_bad;
  const bool had_diverged = steps.left_bad && (tag.longest_ended_streak > 1 || !is_same_step);
  ++steps.restarts;
  if (had_diverged) {
    if (steps.restarts > kAfterDivergence && !std::has_single_bit(steps.restarts))
      return std::nullopt;
  } else {
    if (steps.restarts > (steps.left_bad ? kAfterBadLastStep : kAfterBadBatch)) return std::nullopt;
    DoubleHold(tag);
  }
  steps.has_restarted = true;
  return MarkHealthy(tag);
}

// Whether the value is an Inf that the tag has had from its start, as a best_loss has. Such a tag
// starts anew with each fold.
bool IsInfFromStart(TagHealth& tag, const Reading& reading, int64_t step) {
  if (!reading.scalar || reading.counts.nan > 0 || (tag.kinds_seen & kUnexcused) != 0) return false;
  if (tag.began_with_inf && step <= tag.steps.first && step < LastFiniteStep(tag))
    tag.finite_values = 0;
  tag.began_with_inf |= tag.finite_values == 0;
  return tag.finite_values == 0;
}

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
  DoubleHold(tag);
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
    FitHold(tag, unix_seconds - tag.last_bad_unix_seconds);
  }
  // A fold may be bad from its first value. So is each epoch of a run that has diverged and counts
  // its steps anew in each, and so this counts only once until the tag is finite again.
  // An epoch may also end and begin with a bad batch, so it counts only a few times in all.
  if (tag.occurrences > 1 && step <= tag.steps.first && step < tag.steps.last_bad &&
      (tag.kinds_seen & kUnexcused) != 0 && tag.finite_streak == 0 &&
      tag.steps.bad_restarts < kMostBadRestarts &&
      !std::exchange(tag.steps.has_restarted_bad, true)) {
    ++tag.steps.bad_restarts;
    tag.steps.has_restarted = true;
    tag.occurrences = 1;
    tag.streaks.clear();
  }
  tag.steps.last_bad = tag.steps.highest = step;
  tag.steps.values_back = 0;
  const bool inf_from_start = IsInfFromStart(tag, reading, step);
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
  const bool restarted = std::exchange(tag.steps.has_restarted, false) || OutlastsItsFlaps(tag);
  if (!new_kind && !longer && !receded && !restarted && !std::has_single_bit(tag.occurrences) &&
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
  finding.restarted = restarted;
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
  if (!tag.steps.first) tag.steps.first = step;
  if (reading.counts.nonfinite() > 0) return TrackBad(tag, reading, step, unix_seconds, attempt);
  const bool starts_again = tag.occurrences > 0 && FollowSteps(tag, reading, step);
  TrackFinite(tag, step, reading.value, unix_seconds,
              reading.order != 0 ? reading.order : LoggingOrder::Latest());
  if (tag.occurrences == 0) return std::nullopt;
  if (tag.finite_streak++ == 0) EndStreaks(tag);
  tag.steps.has_restarted_bad = false;
  if (starts_again) return Restart(tag, step);
  if (unix_seconds - tag.last_bad_unix_seconds < HoldSeconds(tag)) return std::nullopt;
  return RecoverIfFinite(tag);
}

std::optional<Finding> RecoverIfFinite(TagHealth& tag) {
  if (tag.occurrences == 0 || tag.finite_streak < kRecoveryValues) return std::nullopt;
  DoubleHold(tag);
  return MarkHealthy(tag);
}

}  // namespace summaryd
