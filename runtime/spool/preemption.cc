#include "runtime/spool/preemption.h"

#include <algorithm>

namespace summaryd::spool {
namespace {

// Longer than the usual grace period, or the time to save a checkpoint.
constexpr double kLongestGraceSeconds = 600;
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

uint64_t StepsSinceNotice(const StreamControl& control) {
  return control.notice.signal == 0 ? 0 : control.steps_made - control.steps_made_at_notice;
}

void PassNotice(const Notice& notice, StreamControl& control) {
  control.steps_made_at_notice = control.steps_made.load();
  control.notice.unix_seconds = notice.unix_seconds.load();
  control.notice.follows_peer = notice.follows_peer.load();
  control.notice.signal = notice.signal.load();
}

}  // namespace summaryd::spool
