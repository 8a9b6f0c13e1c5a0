#include "runtime/writer/job_link.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/status.h"
#include "runtime/spool/root.h"
#include "runtime/writer/identity.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr Duration kHeartbeatTimeout = 5s;

}  // namespace

absl::StatusOr<std::shared_ptr<JobLink>> JobLink::Open(const std::string& root,
                                                       const Destination& destination) {
  SUMMARYD_RETURN_IF_ERROR(spool::PrepareRoot(root));
  std::shared_ptr<JobLink> link(new JobLink());
  link->root_ = root;
  link->job_id_ = FindJobId(root, destination.is_rank);
  link->program_ = destination.program.empty() ? "summaryd" : destination.program;
  SUMMARYD_ASSIGN_OR_RETURN(link->dir_, spool::JobDir::Join(spool::JobPath(root, link->job_id_),
                                                            destination.spool_cap_bytes));
  return link;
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

// The process that this starts takes the Shipper's seat, forks and exits. So the helper is nobody's
// child: the job's own wait() never meets it, and it is never left a zombie.
absl::Status JobLink::StartHelper() const {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };
  // Holding one of the job's pipes would keep whoever reads it waiting.
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);
  }
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::array<std::string, 3> words = {program_, "helper", dir_->path()};
  const std::array<char*, 4> argv = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  pid_t pid = 0;
  if (const int error = posix_spawnp(&pid, argv[0], &files, &attributes, argv.data(), environ)) {
    return SystemError("start the helper", program_, error);
  }
  int result = 0;  // Stays so if the job reaps its children by itself.
  while (waitpid(pid, &result, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(result) && WEXITSTATUS(result) != 0) {
    return absl::InternalError(absl::StrFormat("the helper `%s helper %s` exited with status %d",
                                               program_, dir_->path(), WEXITSTATUS(result)));
  }
  return absl::OkStatus();
}

}  // namespace summaryd
