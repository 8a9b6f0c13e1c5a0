// Often only rank 0 has a writer, so no stream shows that another rank has failed. But a launcher
// has just reaped that rank when it sends SIGTERM to the rest. When it only passes a signal on, it
// signals the first rank before it reaps any.
#pragma once

#include "runtime/spool/format.h"

namespace summaryd::spool {

// Returns a bound on the number of peers if this is its launcher's first rank, and else 0.
uint32_t PeersByEnvironment();
// Does nothing if `most` is 0.
void StartCounting(Peers& peers, uint32_t most);
// Call it at least once a second.
void Recount(Peers& peers, double unix_seconds);
// Whether a peer has ended in the last few seconds. Async-signal-safe.
bool HasLostPeer(const Peers& peers);

}  // namespace summaryd::spool
