// Notices Ctrl-C, SIGTERM and a scheduler's notice. Ctrl-C and SIGTERM end a wait for the daemon,
// and each of these signals changes how the end of the process is told.
#pragma once

#include <csignal>
#include <cstdint>

namespace summaryd {

// Puts a handler of ours in front of the program's handlers for SIGINT and the notice signals. It
// notes the signal and calls the program's handler. A notice signal that has no handler ends the
// process, as it did before. Call this again whenever the program may have installed a handler.
// Not thread-safe.
void ObserveStopSignals();

// The program's own handler in `action`, whether or not ours is in front of it. Async-signal-safe.
sighandler_t HandlerBehind(const struct sigaction& action);

// Ends the process as the signal does when it has no handler. Async-signal-safe.
void DieOfSignal(int number);

// How often SIGINT or SIGTERM has been noticed.
uint32_t StopSignalCount();
// The same for SIGINT alone.
uint32_t InterruptCount();

}  // namespace summaryd
