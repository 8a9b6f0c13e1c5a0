#include "runtime/writer/alert_wait.h"

#include <algorithm>

#include "runtime/base/checksum.h"
#include "runtime/base/names.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;

// A little under the 2 s that are promised, since a wait ends a moment after its deadline.
constexpr Duration kWaitInAMinute = 1950ms;
// A thousand tensors that go bad at once must leave time for the next cause.
constexpr Duration kWaitForFollowers = 500ms;

bool EndsACountedStreak(const Finding& finding, const spool::StreamControl& control) {
  return std::ranges::any_of(finding.streaks, [&](const Streak& streak) {
    return streak.length < 128 &&
           (control.counted_streaks[streak.length / 64] >> (streak.length % 64) & 1U) != 0;
  });
}

}  // namespace

Urgency CauseFilter::Classify(std::string_view tag, int64_t step, const Finding& finding,
                              const spool::StreamControl& control) {
  constexpr uint32_t kInfo = 1;
  if (finding.custom) return finding.custom->severity > kInfo ? Urgency::kNewCause : Urgency::kNone;
  if (finding.unchecked) return Urgency::kNewCause;
  if (finding.harm == Harm::kNone) return Urgency::kNone;
  if (finding.harm == Harm::kStalled)
    return finding.recovered || finding.occurrences > 1 ? Urgency::kNone : Urgency::kNewCause;

  const uint64_t subject =
      finding.watched ? 1 + static_cast<uint64_t>(finding.watched->subject) : 0;
  const uint64_t key = StableHash(tag) + (subject << 8U) + static_cast<uint64_t>(finding.harm);
  if (finding.recovered || finding.restarted || finding.occurrences <= 1) kinds_.erase(key);
  if (finding.recovered) return Urgency::kNone;
  // As in the Tracker, a value that is no longer just an Inf from the start is a kind of its own.
  const unsigned kinds = finding.counts.kinds() | (finding.inf_from_start ? 0 : 8U);
  unsigned& known = kinds_[key];
  const bool is_news = (kinds & ~known) != 0 || EndsACountedStreak(finding, control);
  known |= kinds;
  if (!is_news) return Urgency::kNone;

  const bool follows =
      !finding.restarted && step <= cause_step_ && finding.timing.finite_after_order < cause_order_;
  const bool diverges = finding.harm == Harm::kDamage && !finding.inf_from_start &&
                        (finding.watched || IsLossTag(tag));
  if (follows && (has_diverged_ || !diverges)) return Urgency::kFollower;
  if (!follows) {
    cause_order_ = finding.timing.order;
    cause_step_ = step;
  }
  has_diverged_ = diverges;
  return Urgency::kNewCause;
}

std::optional<Instant> WaitBudget::Begin(Urgency urgency, Instant now) {
  if (waiters_ > 0 && now < deadline_) {
    ++waiters_;
    return deadline_;
  }
  // Any waiter that is left has run out of time, or is a thread that a fork did not copy.
  if (waiters_ > 0) {
    waiters_ = 1;
    End(deadline_);
  }
  while (!spent_.empty() && spent_.front().until < now - std::chrono::minutes(1))
    spent_.pop_front();
  Duration in_all{};
  Duration for_followers{};
  for (const Spent& spent : spent_) {
    in_all += spent.length;
    if (spent.urgency == Urgency::kFollower) for_followers += spent.length;
  }
  if (in_all >= kWaitInAMinute ||
      (urgency == Urgency::kFollower && for_followers >= kWaitForFollowers)) {
    return std::nullopt;
  }
  waiters_ = 1;
  since_ = now;
  urgency_ = urgency;
  return deadline_ = now + kWaitInAMinute - in_all;
}

void WaitBudget::End(Instant now) {
  if (waiters_ == 0) return;
  if (--waiters_ == 0)
    spent_.push_back({.until = now, .length = now - since_, .urgency = urgency_});
}

}  // namespace summaryd
