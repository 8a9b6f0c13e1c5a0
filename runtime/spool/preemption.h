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

enum class Ending : uint8_t {
  kSuccess,      // Exit status 0.
  kOtherStatus,  // Another status, which the program chose.
  kError,        // An exception or a crash.
  kKill,         // SIGKILL, or an end that nothing is known of.
};

// Whether a job that ends in that way was preempted, if it has logged `steps` since the notice.
bool WasPreempted(const Notice& notice, uint64_t steps, Ending ending, double unix_seconds);

// Returns how many steps the stream has logged since its notice.
uint64_t StepsSinceNotice(const StreamControl& control);

// Gives `notice` to the stream, and counts its steps from now.
void PassNotice(const Notice& notice, StreamControl& control);

}  // namespace summaryd::spool
