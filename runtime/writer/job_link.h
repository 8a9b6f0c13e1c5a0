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

// A process's link to its job. It keeps the job's helper running, and prints the helper's notices.
// The Writer starts no thread, so both happen within the user's calls. WritersMutex() guards it.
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
  // The same for every link of the process. For a language binding that has a thread.
  static void PrintAllNotices();

  // Starts a helper if there is none, and replaces one whose heartbeat has stopped.
  // False if none can be started.
  bool SuperviseHelper();

  // Whether a wait for `address` has timed out since the last progress there.
  bool HasTimedOut(const std::string& address, double progress_unix_seconds) const {
    return address == timed_out_address_ && progress_unix_seconds < timed_out_unix_seconds_;
  }
  void NoteTimeout(const std::string& address) {
    timed_out_address_ = address;
    timed_out_unix_seconds_ = UnixSeconds();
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

  std::string timed_out_address_;
  double timed_out_unix_seconds_ = 0;
};

}  // namespace summaryd
