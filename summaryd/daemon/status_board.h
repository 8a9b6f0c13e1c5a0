#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/base/mutex.h"
#include "summaryd/v1/status.pb.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// The counters behind `summaryd status` and the metrics. It never waits on a run, so it answers
// while a disk hangs. Thread-safe.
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

  // Since the daemon started, of all runs.
  struct Totals {
    Change records;
    uint64_t disk_errors = 0;
    uint64_t refused_calls = 0;
    std::map<std::pair<v1::Incident::Reason, v1::Incident::Severity>, uint64_t> incidents;
  };

  void Count(const std::string& run, const Change& change);

  // Also logs the error, unless it repeats the last one. `run` may be empty.
  void NoteError(const std::string& run, const std::string& error);

  // Each of these two also counts it.
  void NoteDiskError(const std::string& run, const std::string& error);
  void NoteRefusedCall(const std::string& error);
  // Counts an incident that has opened, or has risen to a higher severity.
  void CountIncident(const v1::Incident& incident);

  v1::GetStatusResponse Snapshot() const;
  Totals totals() const;

 private:
  v1::RunStatus& Entry(const std::string& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::map<std::string, v1::RunStatus> runs_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
