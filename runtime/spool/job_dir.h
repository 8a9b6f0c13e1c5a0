#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "runtime/base/posix.h"
#include "runtime/spool/format.h"
#include "runtime/spool/shared_memory.h"

namespace summaryd::spool {

// A job's "job" file. It only coordinates live processes: no stored record depends on it.
struct JobPage {
  struct Notice {
    std::atomic<uint64_t> number;  // 0 if the slot is empty or its line was taken.
    std::atomic<uint64_t> attempt_id;
    SharedText<1000> text;
  };

  std::atomic<uint32_t> doorbell;        // A futex that wakes the Shipper.
  std::atomic<uint32_t> streams_made;    // A counter, so that the Shipper need not keep listing.
  std::atomic<uint32_t> retry_requests;  // Counts the requests to end a backoff early.
  std::atomic<int32_t> shipper_pid;
  std::atomic<uint64_t> shipper_pid_namespace;
  std::atomic<uint64_t> heartbeat;  // A counter.
  std::atomic<uint64_t> cap_bytes;
  std::atomic<int64_t> used_bytes;        // The bytes of this job's segments.
  std::atomic<int64_t> other_jobs_bytes;  // The bytes of other jobs, as the Shipper last saw.
  std::atomic<uint64_t> notices_posted;
  std::array<Notice, 31> notices;
};

// One job's directory in the spool: where its writers and its Shipper meet.
// Safe to use from several threads, and to keep using in a forked child.
class JobDir {
 public:
  // Creates the directory if needed, and counts this process among its writers until the object
  // and its copies in forked children are gone.
  static absl::StatusOr<std::shared_ptr<JobDir>> Join(const std::string& path, uint64_t cap_bytes);

  // Opens an existing directory without counting as a writer.
  static absl::StatusOr<std::shared_ptr<JobDir>> Open(const std::string& path);

  const std::string& path() const { return path_; }
  JobPage& page() const { return mapping_.As<JobPage>(); }
  bool Removed() const { return file_.Unlinked(); }

  // These two see the locks of other JobDir objects, and not this object's own.
  bool HasWriters() const;
  bool HasShipper() const;

  // Takes the lock that makes this the job's only Shipper, until this object is gone. Returns false
  // if another has it.
  bool TryBecomeShipper();
  // Records this process as the one to end if the heartbeat stops.
  void PublishShipperPid() const;
  void KillShipper() const;

  // If the job has no writers, keeps new ones out until this object is gone.
  bool TryExcludeWriters();
  // Deletes the directory. Needs TryExcludeWriters().
  void Remove();

  void Ring() const { Bump(page().doorbell); }
  // Wakes the Shipper, and has it reconnect now if it is backing off.
  void RingUrgently() const;

  // Leaves a line for the stderr of the writer with `attempt_id`, or of one of its forked copies.
  // Only the Shipper posts. If there is no room, the line replaces one whose attempt has no reader.
  // False if there is no such line either.
  bool PostNotice(uint64_t attempt_id, std::string_view text,
                  absl::FunctionRef<bool(uint64_t attempt_id)> has_reader) const;
  // Takes the waiting lines for those attempts, oldest first. Each line is taken once.
  std::vector<std::string> TakeNotices(const std::set<uint64_t>& attempt_ids) const;

  // What this job may fill: the rest of the cap, or of the disk if that is less.
  uint64_t AllowanceBytes() const;

 private:
  JobDir(std::string path, Fd file, Mapping mapping)
      : path_(std::move(path)), file_(std::move(file)), mapping_(std::move(mapping)) {}

  std::string path_;
  Fd file_;
  Mapping mapping_;
};

}  // namespace summaryd::spool
