#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/clock.h"
#include "runtime/spool/job_dir.h"
#include "runtime/writer/destination.h"

namespace summaryd {

// A process's tie to its job: keeps the job's helper running, and prints what it has to say.
// The Writer starts no thread, so both happen within the user's calls. Not thread-safe.
class JobLink {
 public:
  // Joins the job in the spool `root`.
  static absl::StatusOr<std::shared_ptr<JobLink>> Open(const std::string& root,
                                                       const Destination& destination);

  const std::string& root() const { return root_; }
  uint64_t job_id() const { return job_id_; }
  const std::shared_ptr<spool::JobDir>& dir() const { return dir_; }

  // From now on, notices for that attempt are printed here.
  void Follow(uint64_t attempt_id) { attempt_ids_.insert(attempt_id); }
  void PrintNotices();

  // Starts a helper if there is none, and replaces one whose heartbeat has stopped.
  // False if none can be started.
  bool SuperviseHelper();

  // When a wait for delivery to `address` last ran out; long ago if none has.
  Instant GaveUpAt(const std::string& address) const {
    return address == gave_up_on_ ? gave_up_at_ : Instant::min();
  }
  void NoteGivingUp(const std::string& address) {
    gave_up_on_ = address;
    gave_up_at_ = Now();
  }

 private:
  JobLink() = default;
  absl::Status StartHelper() const;

  std::string root_;
  uint64_t job_id_ = 0;
  std::shared_ptr<spool::JobDir> dir_;
  std::string program_;

  std::set<uint64_t> attempt_ids_;
  uint64_t notices_seen_ = 0;

  uint64_t heartbeat_ = 0;
  Instant heartbeat_seen_ = Now();
  Instant next_start_;  // A helper that keeps dying is not started again before this.
  Duration start_backoff_{};
  bool start_failed_ = false;

  std::string gave_up_on_;
  Instant gave_up_at_ = Instant::min();
};

}  // namespace summaryd
