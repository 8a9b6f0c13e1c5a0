#include "runtime/writer/job_link.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/base/spawn.h"
#include "runtime/base/status.h"
#include "runtime/spool/root.h"
#include "runtime/writer/identity.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr Duration kHeartbeatTimeout = 5s;

std::vector<std::weak_ptr<JobLink>>& AllLinks() {
  static auto* const kLinks =
      new std::vector<std::weak_ptr<JobLink>>();  // A thread may outlive it.
  return *kLinks;
}

}  // namespace

absl::StatusOr<std::shared_ptr<JobLink>> JobLink::Open(const std::string& root,
                                                       const Destination& destination) {
  SUMMARYD_RETURN_IF_ERROR(spool::PrepareRoot(root));
  std::shared_ptr<JobLink> link(new JobLink());
  link->root_ = root;
  link->job_id_ =
      destination.joins_job ? destination.header.job_id : FindJobId(root, destination.is_rank);
  link->program_ = destination.program.empty() ? "summaryd" : destination.program;
  SUMMARYD_ASSIGN_OR_RETURN(link->dir_, spool::JobDir::Join(spool::JobPath(root, link->job_id_),
                                                            destination.spool_cap_bytes));
  std::erase_if(AllLinks(), [](const std::weak_ptr<JobLink>& old) { return old.expired(); });
  AllLinks().push_back(link);
  return link;
}

void JobLink::PrintAllNotices() {
  for (const std::weak_ptr<JobLink>& known : AllLinks()) {
    if (const std::shared_ptr<JobLink> link = known.lock()) link->PrintNotices();
  }
}

void JobLink::PrintNotices() {
  const uint64_t posted = dir_->page().notices_posted;
  if (std::exchange(notices_seen_, posted) == posted) return;
  for (const std::string& line : dir_->TakeNotices(attempt_ids_)) Tell(line);
}

bool JobLink::SuperviseHelper() {
  const Instant now = Now();
  const uint64_t heartbeat = dir_->page().heartbeat;
  if (std::exchange(heartbeat_, heartbeat) != heartbeat) heartbeat_seen_ = now;
  if (dir_->HasShipper()) {
    if (now - heartbeat_seen_ > kHeartbeatTimeout) {
      dir_->KillShipper();
      heartbeat_seen_ = now;
    }
    return true;
  }
  if (now < next_start_) return !start_failed_;

  const absl::Status status = StartHelper();
  if (!status.ok() && !start_failed_) {
    Tell(absl::StrFormat("warning: %s; summaries wait in %s until `summaryd sync` delivers them",
                         status.message(), dir_->path()));
  }
  start_failed_ = !status.ok();
  const bool died_young = now < next_start_ + 200ms;
  start_backoff_ =
      died_young || start_failed_ ? std::clamp<Duration>(2 * start_backoff_, 50ms, 5s) : 0ms;
  heartbeat_seen_ = Now();
  next_start_ = heartbeat_seen_ + start_backoff_;
  return status.ok();
}

// The process that this starts takes the Shipper's lock, forks and exits. So the helper is no child
// of the job: the job's own wait() never returns it, and it is never left a zombie.
absl::Status JobLink::StartHelper() const {
  // The helper must not inherit the job's pipes, or their readers would wait for it to exit.
  const absl::StatusOr<pid_t> pid = Spawn({.argv = {program_, "helper", dir_->path()}});
  if (!pid.ok()) return absl::InternalError("the helper: " + MessageOf(pid.status()));
  int result = 0;  // It stays 0 if the job has reaped the child itself.
  while (waitpid(*pid, &result, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(result) && WEXITSTATUS(result) != 0) {
    return absl::InternalError(absl::StrFormat("the helper `%s helper %s` exited with status %d",
                                               program_, dir_->path(), WEXITSTATUS(result)));
  }
  return absl::OkStatus();
}

}  // namespace summaryd
