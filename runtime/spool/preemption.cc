#include "runtime/spool/preemption.h"

#include <algorithm>
#include <utility>

namespace summaryd::spool {
namespace {

// A tag that has had no value for this long is not a part of the training.
constexpr double kInUseSeconds = 120;
// People also send SIGUSR1 to dump the stacks of a job that hangs, which then fails with a timeout.
constexpr double kLongestWaitForErrorSeconds = 60;
// A job may finish its step before it leaves. Past these counts it has trained on.
constexpr uint64_t kMostStepsBeforeError = 3;
constexpr uint64_t kMostStepsBeforeExit = 10;

}  // namespace

bool IsNoticeSignal(int number) { return std::ranges::count(kNoticeSignals, number) > 0; }

bool WasPreempted(const Notice& notice, uint64_t steps, Ending ending, double unix_seconds) {
  const uint32_t signal = notice.signal;
  const double age = unix_seconds - notice.unix_seconds;
  if (signal == 0 || age > kLongestGraceSeconds) return false;
  const bool has_trained_on = steps > kMostStepsBeforeExit;
  switch (ending) {
    case Ending::kSuccess:
    case Ending::kKill: return signal == SIGTERM || !has_trained_on;
    case Ending::kOtherStatus: return !has_trained_on;
    case Ending::kError:
      return steps <= kMostStepsBeforeError &&
             (signal == SIGTERM || age < kLongestWaitForErrorSeconds);
  }
  return false;
}

void StepCounter::Note(int64_t step, double used_unix_seconds, double first_used_unix_seconds,
                       StreamControl& control) {
  const double notice = control.notice.unix_seconds;
  if (std::exchange(notice_unix_seconds_, notice) != notice) {
    steps_ = used_unix_seconds > notice - kInUseSeconds || first_used_unix_seconds > notice ? 1 : 0;
  } else if (steps_ > 0 && step != step_) {
    ++steps_;
  }
  step_ = step;
  if (steps_ > control.steps_since_notice) control.steps_since_notice = steps_;
}

void PassNotice(const Notice& notice, StreamControl& control) {
  control.steps_since_notice = 0;
  control.notice.unix_seconds = notice.unix_seconds.load();
  control.notice.follows_peer = notice.follows_peer.load();
  control.notice.signal = notice.signal.load();
}

}  // namespace summaryd::spool
