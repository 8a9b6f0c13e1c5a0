#pragma once

namespace summaryd {

// Tells the ways in which a C++ program can end apart; Python has hooks of its own for this.
// Chains a std::terminate handler that reports an uncaught exception and, if SIGINT has no handler,
// installs one that notes a Ctrl-C and then lets the signal end the process as before.
// Only the first call does anything.
void WatchCppEndings();

}  // namespace summaryd
