#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/base/clock.h"
#include "runtime/spool/stream_writer.h"
#include "runtime/writer/job_link.h"
#include "runtime/writer/writers_lock.h"

namespace summaryd {

// Polled during a wait; true ends it, as on Ctrl-C.
using Interrupted = absl::FunctionRef<bool()>;
inline bool NeverInterrupted() { return false; }

// A stream that this process writes, or wrote and has yet to see delivered.
struct OpenStream {
  std::shared_ptr<JobLink> link;
  std::unique_ptr<spool::StreamWriter> writer;
  std::string run;
  std::string address;
  Duration exit_wait = Duration::max();
  uint32_t interrupts_at_start = 0;
  bool is_cut_short = false;
  bool awaited = false;  // The stream is closed, and a wait for its delivery has ended.
};

// Waits until readers can see what `request` covers. Gives up at once if the daemon is away.
bool AwaitFlush(OpenStream& stream, uint32_t request, Instant deadline, Interrupted interrupted)
    ABSL_LOCKS_EXCLUDED(WritersMutex());

// Waits until the event file has all that was appended, and the receivers of the alerts that it
// raised have been tried. Does not wait for a daemon that is away.
void AwaitAlerts(OpenStream& stream, const spool::PerLane<uint64_t>& appended, Instant deadline,
                 Interrupted interrupted) ABSL_LOCKS_EXCLUDED(WritersMutex());

// The two waits below last while delivery advances. They end after 10 s without progress, on Ctrl-C
// or SIGTERM, and at once if the daemon is away.

// Whether a wait for room in the spool could succeed.
bool IsWorthWaitingFor(const OpenStream& stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

// Waits until `has_room`, which is called with the lock held.
void AwaitRoom(OpenStream& stream, absl::FunctionRef<bool()> has_room, Interrupted interrupted)
    ABSL_LOCKS_EXCLUDED(WritersMutex());

// Waits until closed streams are synced and their alerts have been tried. Says on stderr how the
// wait is going, and what is left if it gives up. A stream's `exit_wait` counts from `since`.
void AwaitDelivery(std::span<const std::shared_ptr<OpenStream>> streams, Instant since,
                   Interrupted interrupted) ABSL_LOCKS_EXCLUDED(WritersMutex());

// A language binding runs a logging call's wait through this. Python's releases the GIL, and runs
// signal handlers whenever `interrupted` is polled.
using Wait = absl::FunctionRef<void(Interrupted interrupted)>;
inline void WaitPlainly(Wait wait) { wait(NeverInterrupted); }
inline void (*run_wait)(Wait wait) = WaitPlainly;

}  // namespace summaryd
