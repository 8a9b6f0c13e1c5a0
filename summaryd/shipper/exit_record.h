#pragma once

#include "runtime/spool/format.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Says how a stream has ended, or would have if its writer were gone now. It changes nothing, and
// does not ask the job's cgroup.
v1::Record PeekAtExit(const v1::StreamHeader& header, const spool::StreamControl& control);

// Says how a stream has ended. The record has a fixed position, and what the first call learns from
// the job's cgroup stays in `control`, so every Shipper sends the same one.
v1::Record ExitRecordOf(const v1::StreamHeader& header, spool::StreamControl& control);

// Call this often while the writer lives. It forgets the out-of-memory kills that the job has
// outlived, and keeps the `notice_signal` of `header` current. Returns true if that changed, and
// the daemon should get the header again.
bool FollowLiveStream(v1::StreamHeader& header, spool::StreamControl& control);

}  // namespace summaryd
