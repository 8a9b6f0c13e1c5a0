// A scheduler kills the helper along with the job. So the call that makes a new cause known waits
// until its alert is out. These classes decide which calls wait, and for how long.
#pragma once

#include <deque>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "runtime/base/clock.h"
#include "runtime/findings/finding.h"
#include "runtime/spool/format.h"

namespace summaryd {

// Why a call should wait, in ascending order.
enum class Urgency : uint8_t {
  kNone,
  // A tensor has gone bad along with another. It is news only if the rules ignored that other one.
  kFollower,
  kNewCause,
};

// Picks the findings of one writer that can be the first news of a cause. Not thread-safe.
class CauseFilter {
 public:
  // `control` is that of the writer's stream, and says which streaks the rules count.
  Urgency Classify(std::string_view tag, int64_t step, const Finding& finding,
                   const spool::StreamControl& control);

 private:
  // The kinds of bad value that each unhealthy tensor has had.
  absl::flat_hash_map<uint64_t, unsigned> kinds_;
  uint64_t cause_order_ = 0;  // Of the latest new cause; see LoggingOrder.
  int64_t cause_step_ = 0;
  bool has_diverged_ = false;  // A loss or a watch's damage has gone bad since then.
};

// Keeps a process's waits for alerts to 2 s in any minute. Reads no clock. Not thread-safe.
class WaitBudget {
 public:
  // Returns when a wait that starts now has to end, or nothing if it may not start. Waits that
  // overlap share one deadline.
  std::optional<Instant> Begin(Urgency urgency, Instant now);
  // Follows each Begin() that has returned a deadline.
  void End(Instant now);

 private:
  struct Spent {
    Instant until;
    Duration length;
    Urgency urgency;
  };

  std::deque<Spent> spent_;
  int waiters_ = 0;
  Instant since_;
  Instant deadline_;
  Urgency urgency_ = Urgency::kNone;
};

}  // namespace summaryd
