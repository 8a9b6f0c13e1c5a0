#pragma once

#include <cstdint>
#include <memory>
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
  bool awaited = false;  // It is closed, and has had its wait.
};

// Waits until readers can see what `request` covers. Gives up at once if the daemon is away.
bool AwaitFlush(OpenStream& stream, uint32_t request, Instant deadline, Interrupted interrupted)
    ABSL_LOCKS_EXCLUDED(WritersMutex());

// Waits until a closed stream is synced and its alerts have been tried, and returns within 10 s of
// `since`. If that did not happen, says where the data is.
bool AwaitDelivery(OpenStream& stream, Instant since, Interrupted interrupted)
    ABSL_LOCKS_EXCLUDED(WritersMutex());

}  // namespace summaryd
