#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/base/mutex.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd {

// The counters behind `summaryd status`. It never waits on a run, so it answers while a disk hangs.
// Thread-safe.
class StatusBoard {
 public:
  // Amounts to add.
  struct Change {
    int64_t open_streams = 0;
    int64_t backlog = 0;
    uint64_t written = 0;
    uint64_t dropped = 0;
    uint64_t refused = 0;
  };

  void Count(const std::string& run, const Change& change);

  // Also logs the error, unless it repeats the last one. `run` may be empty.
  void NoteError(const std::string& run, const std::string& error);

  v1::GetStatusResponse Snapshot() const;

 private:
  v1::RunStatus& Entry(const std::string& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::map<std::string, v1::RunStatus> runs_ ABSL_GUARDED_BY(mutex_);
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
