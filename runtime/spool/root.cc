#include "runtime/spool/root.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd::spool {
namespace {

// The ids in the names "<prefix><16 hex digits>" under `path`.
std::vector<uint64_t> ListIds(const std::string& path, const std::string& prefix) {
  std::vector<uint64_t> ids;
  for (const std::string& name : ListDirectory(path).value_or(std::vector<std::string>())) {
    if (!name.starts_with(prefix)) continue;
    const uint64_t id = ParseUnsigned(name.substr(prefix.size()), 16).value_or(0);
    if (name == prefix + Hex(id)) ids.push_back(id);
  }
  return ids;
}

}  // namespace

std::vector<std::string> CandidateRoots() {
  std::vector<std::string> roots;
  if (const std::optional<std::string> chosen = GetEnv("SUMMARYD_SPOOL")) {
    std::error_code error;
    const auto resolved =
        std::filesystem::weakly_canonical(std::filesystem::absolute(*chosen, error), error);
    roots.push_back(error ? *chosen : resolved.string());
  }
  for (const char* parent : {"/var/tmp", "/tmp", "/dev/shm"}) {
    roots.push_back(absl::StrFormat("%s/summaryd-%d", parent, geteuid()));
  }
  return roots;
}

std::vector<std::string> RootsInUse() {
  std::vector<std::string> roots = CandidateRoots();
  if (GetEnv("SUMMARYD_SPOOL") && PrepareRoot(roots[0]).ok()) roots.resize(1);
  return roots;
}

absl::Status CheckOwnDirectory(const std::string& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return SystemError("use", path);
  if (!S_ISDIR(info.st_mode)) return absl::FailedPreconditionError(path + " is not a directory");
  if (info.st_uid != geteuid()) return absl::PermissionDeniedError(path + " is another user's");
  return absl::OkStatus();
}

absl::Status PrepareRoot(const std::string& root) {
  std::error_code ignored;  // The mkdir below reports the cause.
  std::filesystem::create_directories(std::filesystem::path(root).parent_path(), ignored);
  if (mkdir(root.c_str(), 0700) != 0 && errno != EEXIST) return SystemError("create", root);
  // A folder that root owns, such as a scratch folder, is as safe as the user's own.
  struct stat info{};
  if (lstat(root.c_str(), &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == 0) {
    return absl::OkStatus();
  }
  return CheckOwnDirectory(root);
}

absl::StatusOr<uint64_t> CapFromEnvironment() {
  const std::optional<std::string> text = GetEnv("SUMMARYD_SPOOL_CAP_MB");
  if (!text) return kDefaultSpoolCapBytes;
  const uint64_t mebibytes = ParseUnsigned(*text).value_or(0);
  if (mebibytes == 0 || mebibytes > uint64_t{1} << 30U) {
    return Invalid("SUMMARYD_SPOOL_CAP_MB is %s, not a positive whole number of MiB",
                   Quoted(*text));
  }
  return mebibytes * kMiB;
}

std::string JobPath(const std::string& root, uint64_t job_id) {
  return root + "/job-" + Hex(job_id);
}

std::vector<std::string> ListJobs(const std::string& root) {
  std::vector<std::string> paths;
  for (const uint64_t id : ListIds(root, "job-")) {
    if (CheckOwnDirectory(JobPath(root, id)).ok()) paths.push_back(JobPath(root, id));
  }
  return paths;
}

std::vector<uint64_t> ListStreams(const std::string& job_path) {
  return ListIds(job_path, "stream-");
}

std::string StreamPath(const std::string& job_path, uint64_t stream_id) {
  return job_path + "/stream-" + Hex(stream_id);
}

}  // namespace summaryd::spool
