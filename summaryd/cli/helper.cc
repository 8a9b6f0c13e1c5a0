#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "runtime/base/limits.h"
#include "runtime/base/spawn.h"
#include "runtime/spool/root.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/shipping.h"

namespace summaryd::cli {
namespace {

// The helpers of a spool share one log, with one older file behind it.
void LogTo(const std::string& root) {
  const std::string path = absl::StrFormat("%s/helper-%d.log", root, geteuid());
  if (struct stat info{}; lstat(path.c_str(), &info) == 0 && std::cmp_greater(info.st_size, kMiB)) {
    static_cast<void>(rename(path.c_str(), (path + ".old").c_str()));
  }
  if (const auto log = OpenRegularFile(path, O_WRONLY | O_CREAT | O_APPEND); log.ok()) {
    dup2(log->get(), STDERR_FILENO);
  }
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e [%P] %l: %v");
}

}  // namespace

int Helper(const std::string& job_path) {
  absl::StatusOr<std::shared_ptr<spool::JobDir>> job = spool::JobDir::Open(job_path);
  if (!job.ok()) return Fail(job.status());
  if (!(*job)->TryBecomeShipper()) return 0;  // Another rank's helper was first.
  // The writer waits for this process to exit, and then knows that the Shipper's lock is taken. The
  // child inherits the lock.
  const pid_t child = fork();
  if (child < 0) return Fail(SystemError("fork", "the helper"));
  if (child > 0) _exit(0);
  setpgid(0, 0);
  (*job)->PublishShipperPid();

  const std::string root = std::filesystem::path(job_path).parent_path();
  LogTo(root);
  // Keep an image's buffers in the heap. Faulting them in anew takes a quarter of its time.
  mallopt(M_MMAP_THRESHOLD, 4 * kMiB);
  mallopt(M_TRIM_THRESHOLD, 8 * kMiB);
  Shipper::Options options;
  options.job = *std::move(job);
  options.route.root = root;
  options.roots = spool::RootsInUse();
  if (std::ranges::find(options.roots, root) == options.roots.end()) options.roots.push_back(root);
  const ShippingReport report = ShipFromThisProcess(std::move(options));
  for (const std::string& problem : report.problems) spdlog::warn("{}", problem);
  if (report.needs_successor) {
    spdlog::warn("the file {}/job was deleted; starting another helper", job_path);
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    if (const auto pid = Spawn({.argv = {program, "helper", job_path}}); !pid.ok())
      return Fail(pid.status());
  }
  return report.problems.empty() ? 0 : 1;
}

}  // namespace summaryd::cli
