#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/daemon/context.h"
#include "summaryd/daemon/run.h"
#include "summaryd/store/run_names.h"

namespace summaryd {

// A daemon without its network: the runs that are in use, and the threads that serve them.
// A run's files are first read when a client names it, so starting takes no time. Thread-safe.
class RunRegistry {
 public:
  explicit RunRegistry(DaemonOptions options);
  // Stops the threads. What was not drained is left as a kill would leave it.
  ~RunRegistry();

  DaemonContext& context() { return context_; }
  const DaemonContext& context() const { return context_; }

  // Runs `task`, which may call Find() for that run name, on a worker. The tasks of one name run
  // one at a time, so a folder that hangs takes one worker however many clients ask for it.
  void PostLookUp(const std::string& name, Task task);

  // Checks and normalizes `header`, and gives its run. May block on the disk.
  absl::StatusOr<std::shared_ptr<Run>> Find(v1::StreamHeader& header);
  // The run in that folder. `label` is as for Run.
  absl::StatusOr<std::shared_ptr<Run>> RunAt(const Location& base, const std::string& label);

  // Searches the logdir, in the background, for messages that an earlier daemon left pending.
  void ResumeDeliveries();
  // Takes on the streams that an earlier daemon left open. Comes before any client.
  void ExpectOpenStreams();

  // Puts another config in force. Not for the embedded daemon.
  void Reconfigure(Config config);

  // Refuses new clients, syncs and ends the present ones, and waits until each pending notification
  // has been tried. False if `timeout` passed first.
  bool Drain(Duration timeout);

 private:
  std::vector<std::shared_ptr<Run>> Runs();
  void SweepIfDue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  DaemonContext context_;
  RunNames names_;
  Mutex mutex_;
  std::map<std::string, std::weak_ptr<Run>> runs_ ABSL_GUARDED_BY(mutex_);  // By path.
  // By AttemptKey(). An attempt stays with its run when the run's folder is renamed.
  std::map<std::string, std::weak_ptr<Run>> attempts_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::weak_ptr<Strand>> look_ups_ ABSL_GUARDED_BY(mutex_);  // By name.
  size_t sweep_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace summaryd
