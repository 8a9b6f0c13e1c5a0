#include "runtime/spool/job_dir.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>
#include <thread>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"

namespace summaryd::spool {
namespace {

using std::chrono_literals::operator""ms;

// The bytes of the job file that are locked.
constexpr int kShipperByte = 0;
constexpr int kWritersByte = 1;

uint64_t PidNamespace() {
  struct stat info{};
  return stat("/proc/self/ns/pid", &info) == 0 ? info.st_ino : 0;
}

}  // namespace

absl::StatusOr<std::shared_ptr<JobDir>> JobDir::Join(const std::string& path, uint64_t cap_bytes) {
  // An earlier job with this id may have a Shipper that is removing the directory just now.
  const Instant deadline = Now() + 500ms;
  for (; Now() < deadline; std::this_thread::sleep_for(1ms)) {
    if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return SystemError("create", path);
    absl::StatusOr<std::shared_ptr<JobDir>> job = Open(path);
    if (absl::IsNotFound(job.status())) continue;
    if (!job.ok()) return job;
    SUMMARYD_ASSIGN_OR_RETURN(const bool joined,
                              TryLockByte((*job)->file_, kWritersByte, LockKind::kShared));
    if (!joined || (*job)->Removed()) continue;
    (*job)->page().cap_bytes = cap_bytes;
    return job;
  }
  return absl::UnavailableError(path + " is held by a helper that does not let go");
}

absl::StatusOr<std::shared_ptr<JobDir>> JobDir::Open(const std::string& path) {
  SUMMARYD_RETURN_IF_ERROR(CheckOwnDirectory(path));
  const std::string file_path = path + "/job";
  // Locks get an open file of their own, since a mapping would keep them alive.
  SUMMARYD_ASSIGN_OR_RETURN(Fd file, OpenRegularFile(file_path, O_RDWR | O_CREAT));
  SUMMARYD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Reserve(file_path, 0, sizeof(JobPage)));
  return std::shared_ptr<JobDir>(new JobDir(path, std::move(file), std::move(mapping)));
}

bool JobDir::HasWriters() const { return ByteIsLocked(file_, kWritersByte); }

bool JobDir::HasShipper() const { return ByteIsLocked(file_, kShipperByte); }

bool JobDir::TryBecomeShipper() {
  if (!TryLockByte(file_, kShipperByte, LockKind::kExclusive).value_or(false)) return false;
  page().shipper_pid = 0;
  return true;
}

void JobDir::PublishShipperPid() const {
  page().shipper_pid_namespace = PidNamespace();
  page().shipper_pid = getpid();
}

void JobDir::KillShipper() const {
  const pid_t pid = page().shipper_pid;
  // In another PID namespace, the number would name some other process.
  if (pid > 1 && pid != getpid() && page().shipper_pid_namespace == PidNamespace() &&
      HasShipper()) {
    kill(pid, SIGKILL);
  }
}

bool JobDir::TryExcludeWriters() {
  return TryLockByte(file_, kWritersByte, LockKind::kExclusive).value_or(false);
}

void JobDir::Remove() {
  if (Removed()) return;  // A newer job may have a directory of this name by now.
  // Delete the job file last, because a new writer may take the directory once it is gone.
  std::error_code ignored;
  for (const std::string& name : ListDirectory(path_).value_or(std::vector<std::string>())) {
    if (name != "job") std::filesystem::remove_all(path_ + "/" + name, ignored);
  }
  unlink((path_ + "/job").c_str());
  rmdir(path_.c_str());
}

void JobDir::RingUrgently() const {
  ++page().retry_requests;
  Ring();
}

bool JobDir::PostNotice(uint64_t attempt_id, std::string_view text,
                        absl::FunctionRef<bool(uint64_t attempt_id)> has_reader) const {
  const uint64_t number = page().notices_posted + 1;
  JobPage::Notice& slot = *std::ranges::min_element(
      page().notices, {}, [](const JobPage::Notice& notice) { return notice.number.load(); });
  if (slot.number != 0 && has_reader(slot.attempt_id)) return false;
  slot.number = 0;
  slot.attempt_id = attempt_id;
  slot.text.Store(Printable(text, 990));
  slot.number = number;
  page().notices_posted = number;
  return true;
}

std::vector<std::string> JobDir::TakeNotices(const std::set<uint64_t>& attempt_ids) const {
  std::map<uint64_t, std::string> taken;
  for (JobPage::Notice& slot : page().notices) {
    uint64_t number = slot.number;
    if (number == 0 || !attempt_ids.contains(slot.attempt_id)) continue;
    std::string text = slot.text.Load();
    // Fails if another process took the line, or the Shipper wrote over it meanwhile.
    if (slot.number.compare_exchange_strong(number, 0)) taken.emplace(number, std::move(text));
  }
  std::vector<std::string> lines;
  lines.reserve(taken.size());
  for (auto& [number, text] : taken) lines.push_back(std::move(text));
  return lines;
}

uint64_t JobDir::AllowanceBytes() const {
  const uint64_t cap = page().cap_bytes;
  const uint64_t others = std::max<int64_t>(page().other_jobs_bytes, 0);
  // Backlogs that other jobs cannot deliver must not starve a job that can.
  uint64_t allowance = std::max(cap - std::min(cap, others), cap / 16);
  if (struct statvfs disk{}; fstatvfs(file_.get(), &disk) == 0 && disk.f_blocks > 0) {
    const uint64_t used = std::max<int64_t>(page().used_bytes, 0);
    allowance = std::min<uint64_t>(allowance, used + (disk.f_bavail * disk.f_frsize));
  }
  return allowance;
}

}  // namespace summaryd::spool
