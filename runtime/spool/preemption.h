// Decides whether a signal from a scheduler explains a job's end. The writer, the Shipper and
// `summaryd run` all ask here, so they agree. Everything here is async-signal-safe.
#pragma once

#include <array>
#include <csignal>
#include <cstdint>

#include "runtime/spool/format.h"

namespace summaryd::spool {

// The signals with which schedulers end a job, or give notice that they soon will.
inline constexpr std::array kNoticeSignals = {SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
bool IsNoticeSignal(int number);

// Longer than the usual grace period, or the time to save a checkpoint.
inline constexpr double kLongestGraceSeconds = 600;

enum class Ending : uint8_t {
  kSuccess,      // Exit status 0.
  kOtherStatus,  // Another status, which the program chose.
  kError,        // An exception or a crash.
  kKill,         // SIGKILL, or an end that nothing is known of.
};

// Whether a job that ends in that way was preempted, if it has logged `steps` since the notice.
bool WasPreempted(const Notice& notice, uint64_t steps, Ending ending, double unix_seconds);

// Whether the stream has a notice that can still explain its end, so that steps must be counted.
inline bool CountsSteps(const StreamControl& control, double unix_seconds) {
  return unix_seconds <
         control.notice.unix_seconds.load(std::memory_order_relaxed) + kLongestGraceSeconds;
}

// Counts the steps of one tag, or of a writer's watches, since the latest notice. A last evaluation
// has steps too, so a tag counts only if it was in use shortly before the notice.
class StepCounter {
 public:
  // `used` is the time of the tag's previous value, and `first_used` that of the writer's first.
  void Note(int64_t step, double used_unix_seconds, double first_used_unix_seconds,
            StreamControl& control);

 private:
  double notice_unix_seconds_ = 0;
  int64_t step_ = 0;
  uint64_t steps_ = 0;  // 0 if the tag does not count.
};

// Gives `notice` to the stream, and counts its steps from now.
void PassNotice(const Notice& notice, StreamControl& control);

}  // namespace summaryd::spool
