#pragma once

#include <algorithm>
#include <deque>

#include "runtime/base/clock.h"
#include "summaryd/notify/send.h"

namespace summaryd {

// When one receiver may next be sent to. Reads no clock. Not thread-safe.
class Pacer {
 public:
  static constexpr Duration kLongestWait = std::chrono::minutes(5);
  static constexpr Duration kMemory = std::chrono::minutes(15);

  Pacer(RateLimits limits, Duration first_retry) : limits_(limits), first_retry_(first_retry) {}

  // Returns the time of the next send. The wait for a retry doubles with each failure, but a new
  // message (`news`) gets an early try. For a receiver that people read, the wait doubles with each
  // message, so that many messages become a few digests. `hurry` turns that off.
  Instant Next(bool news, bool hurry) const {
    Duration wait = limits_.spacing;
    if (failures_ > 0) {
      wait = std::max(wait, Doubled(first_retry_, news ? 0 : failures_ - 1));
    } else if (limits_.read_by_people && !hurry && !recent_.empty()) {
      wait = Doubled(wait, recent_.size() - 1);
    }
    return std::max(last_try_ + wait, paused_until_);
  }

  void NoteTry(Instant now, const Outcome& outcome) {
    last_try_ = now;
    paused_until_ = now + outcome.pause;
    failures_ = absl::IsUnavailable(outcome.status) ? failures_ + 1 : 0;
    if (!limits_.read_by_people || !outcome.status.ok()) return;
    recent_.push_back(now);
    while (recent_.front() < now - kMemory) recent_.pop_front();
  }

  bool failing() const { return failures_ > 0; }
  const RateLimits& limits() const { return limits_; }

 private:
  static Duration Doubled(Duration wait, size_t times) {
    return std::min(wait * (int64_t{1} << std::min<size_t>(times, 20)), kLongestWait);
  }

  RateLimits limits_;
  Duration first_retry_;
  Instant last_try_ = Instant() - std::chrono::hours(1);
  Instant paused_until_;
  size_t failures_ = 0;
  std::deque<Instant> recent_;  // Messages that people got.
};

}  // namespace summaryd
