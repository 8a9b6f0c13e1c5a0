#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/findings/tracker.h"

namespace summaryd {

// A gradient norm that is Inf on a step that a loss scaler skips does no harm, but it is often
// logged before anyone knows of the skip. So while a scaler is watched, bad readings wait here for
// their step's outcome. Not thread-safe.
class SkipGate {
 public:
  struct Held {
    std::string tag;
    Reading reading;
    int64_t step = 0;
    double unix_seconds = 0;
    double previous_unix_seconds = 0;  // When the tag was logged before this; 0 if never.
  };
  using Release = absl::FunctionRef<void(const Held& held, bool skipped)>;

  // The longest that a reading is held if no step ends, as in an evaluation loop.
  static constexpr double kLongestHoldSeconds = 60;

  void Watch(bool watching) { watchers_ += watching ? 1 : -1; }
  bool active() const { return watchers_ > 0; }
  // Whether a bad value of that tag has to wait. A loss does not, since no skip excuses it.
  bool Holds(std::string_view tag) const;

  // Holds a reading, or releases it at once if its step's outcome is known already.
  void Hold(Held held, Release release);

  // A training step ended at that time, and has now been judged.
  void OnStep(int64_t step, double ended_unix_seconds, bool skipped, Release release);
  // Releases the readings that were logged before that time.
  void Drain(double before_unix_seconds, bool skipped, Release release);

 private:
  // Some loops increment the step before they log, so the next step number counts too.
  bool FollowsASkip(int64_t step) const {
    return last_skipped_ && static_cast<uint64_t>(step) - static_cast<uint64_t>(last_step_) <= 1;
  }

  bool AveragesASkip(const Held& held) const;

  int watchers_ = 0;
  double last_skip_unix_seconds_ = 0;
  std::deque<Held> held_;
  int64_t last_step_ = 0;
  bool last_skipped_ = false;
};

}  // namespace summaryd
