#include "runtime/writer/identity.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/checksum.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"
#include "runtime/spool/job_dir.h"
#include "runtime/spool/root.h"

namespace summaryd {
namespace {

// Enough for a launcher, a shell or two and a worker pool.
constexpr size_t kMaxAncestors = 8;

std::optional<uint32_t> EnvNumber(const char* name) {
  const std::optional<uint64_t> value = ParseUnsigned(GetEnv(name).value_or(""));
  if (!value || *value > std::numeric_limits<int32_t>::max()) return std::nullopt;
  return static_cast<uint32_t>(*value);
}

// Slurm numbers the tasks of a sweep just as it numbers ranks. Only ranks have a way to reach each
// other.
bool TasksTalkToEachOther() {
  for (const char* name : {"MASTER_ADDR", "JAX_COORDINATOR_ADDRESS", "TF_CONFIG", "HOROVOD_SIZE"}) {
    if (GetEnv(name)) return true;
  }
  return EnvNumber("WORLD_SIZE") > 1U || dlsym(RTLD_DEFAULT, "MPI_Init") != nullptr;
}

std::string FirstLine(const std::string& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

struct ProcessInfo {
  std::string name;  // Unique among all processes on all hosts.
  std::string parent;
  uint64_t flags = 0;
};

std::optional<ProcessInfo> ReadProcess(const std::string& pid) {
  const std::string line = FirstLine("/proc/" + pid + "/stat");
  // The command's name, in brackets, may hold anything. Field 3 of proc(5) follows it.
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  if (fields.size() < 20) return std::nullopt;
  return ProcessInfo{.name = absl::StrCat(FirstLine("/proc/sys/kernel/random/boot_id"), HostName(),
                                          " ", line.substr(0, line.find(' ')), " ", fields[19]),
                     .parent = fields[1],
                     .flags = ParseUnsigned(fields[6]).value_or(0)};
}

// What launchers tell every rank of one launch, on every host.
std::string LaunchSignature() {
  std::string signature;
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
                           "TORCHELASTIC_RESTART_COUNT", "JAX_COORDINATOR_ADDRESS", "SLURM_JOB_ID",
                           "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) {
    if (const auto value = GetEnv(name)) absl::StrAppend(&signature, name, "=", *value, "\n");
  }
  return signature;
}

bool IsLive(const std::string& root, uint64_t job_id) {
  const auto job = spool::JobDir::Open(spool::JobPath(root, job_id));
  return job.ok() && (*job)->HasWriters();
}

}  // namespace

std::optional<uint32_t> RankFromEnvironment() {
  if (const auto rank = EnvNumber("RANK")) return rank;
  if (EnvNumber("OMPI_COMM_WORLD_SIZE") > 1U) return EnvNumber("OMPI_COMM_WORLD_RANK");
  if (EnvNumber("SLURM_NTASKS") > 1U && !TasksTalkToEachOther()) return std::nullopt;
  if (EnvNumber("PMI_SIZE") > 1U) return EnvNumber("PMI_RANK");
  return EnvNumber("SLURM_NTASKS") > 1U ? EnvNumber("SLURM_PROCID") : std::nullopt;
}

uint64_t FindJobId(const std::string& root, bool is_rank) {
  std::vector<std::string> lineage;  // This process, its parent, and so on.
  for (auto process = ReadProcess("self"); process && lineage.size() <= kMaxAncestors;
       process = ReadProcess(process->parent)) {
    lineage.push_back(process->name);
  }
  const auto ranks_of = [](const std::string& name) { return StableHash("ranks of " + name); };
  if (const std::string launch = is_rank ? LaunchSignature() : ""; !launch.empty()) {
    return StableHash(launch);
  }
  for (const std::string& name : lineage) {
    if (IsLive(root, StableHash(name))) return StableHash(name);
    if (is_rank && IsLive(root, ranks_of(name))) return ranks_of(name);
  }
  if (is_rank && lineage.size() > 1) return ranks_of(lineage[1]);
  return lineage.empty() ? RandomId() : StableHash(lineage[0]);
}

bool IsForkedChild() {
  constexpr uint64_t kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  const std::optional<ProcessInfo> self = ReadProcess("self");
  return self && (self->flags & kForkedWithoutExec) != 0;
}

}  // namespace summaryd
