// Notices Ctrl-C and SIGTERM in a program that handles them itself. They end a wait for the daemon,
// and an exit status other than 0 is no failure after them.
#pragma once

#include <csignal>
#include <cstdint>

namespace summaryd {

// Puts a handler of ours in front of the program's handlers for SIGINT and SIGTERM. It counts the
// signal and calls the program's handler. A signal that has no handler is left alone. Call it again
// whenever the program may have installed a handler. Not thread-safe.
void ObserveStopSignals();

// The program's own handler in `action`, whether or not ours is in front of it. Async-signal-safe.
sighandler_t HandlerBehind(const struct sigaction& action);

// How many of these signals have been noticed.
uint32_t StopSignalCount();

}  // namespace summaryd
