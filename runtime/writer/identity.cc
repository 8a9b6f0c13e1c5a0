#include "runtime/writer/identity.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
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

// Slurm and Kubernetes number the tasks of a sweep just as they number ranks. Only ranks have a way
// to reach each other.
bool TasksTalkToEachOther() {
  for (const char* name : {"MASTER_ADDR", "JAX_COORDINATOR_ADDRESS", "TF_CONFIG", "HOROVOD_SIZE"}) {
    if (GetEnv(name)) return true;
  }
  return EnvNumber("WORLD_SIZE") > 1U || dlsym(RTLD_DEFAULT, "MPI_Init") != nullptr;
}

// Returns null unless TF_CONFIG holds that key.
nlohmann::json TfConfig(const char* key) {
  const auto config = nlohmann::json::parse(GetEnv("TF_CONFIG").value_or(""), nullptr, false);
  return config.is_object() ? config.value(key, nlohmann::json()) : nlohmann::json();
}

// TensorFlow numbers each type of task from 0. Here the chief is first, and an evaluator is last.
std::optional<uint32_t> RankInTfCluster() {
  nlohmann::json cluster = TfConfig("cluster");
  nlohmann::json task = TfConfig("task");
  if (!cluster.is_object() || !task.is_object() || !task["index"].is_number_unsigned())
    return std::nullopt;
  std::optional<uint32_t> rank;
  uint32_t tasks = 0;
  for (const char* type : {"chief", "master", "worker", "ps", "evaluator"}) {
    if (task["type"] == type) rank = tasks + task["index"].get<uint16_t>();
    tasks += cluster[type].size();
  }
  return tasks > 1 || rank > 0U ? rank : std::nullopt;
}

// Lightning's launcher does not say how many processes a node has, so each node gets 100 numbers.
std::optional<uint32_t> RankOnNode() {
  const std::optional<uint32_t> node = EnvNumber("NODE_RANK");
  const std::optional<uint32_t> local = EnvNumber("LOCAL_RANK");
  if ((!node && !local) || EnvNumber("WORLD_SIZE") == 1U) return std::nullopt;
  return (node.value_or(0) * EnvNumber("LOCAL_WORLD_SIZE").value_or(100)) + local.value_or(0);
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

// What launchers tell every rank of one launch, on every host. TORCHELASTIC_RESTART_COUNT is not
// among them, since each node counts its own restarts.
std::string LaunchSignature() {
  std::string signature;
  for (const char* name :
       {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "JAX_COORDINATOR_ADDRESS",
        "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"}) {
    if (const auto value = GetEnv(name)) absl::StrAppend(&signature, name, "=", *value, "\n");
  }
  if (const nlohmann::json cluster = TfConfig("cluster"); !cluster.empty())
    signature += cluster.dump();
  // The Python package sets this from what the job gave to jax.distributed.initialize.
  return signature.empty() ? GetEnv("_SUMMARYD_COORDINATOR").value_or("") : signature;
}

std::string FindSchedulerJob() {
  const std::optional<std::string> array = GetEnv("SLURM_ARRAY_JOB_ID");
  if (const auto task = GetEnv("SLURM_ARRAY_TASK_ID"); array && task) return *array + "_" + *task;
  if (const auto job = GetEnv("LSB_JOBID"); job && EnvNumber("LSB_JOBINDEX") > 0U)
    return absl::StrCat(*job, "[", *EnvNumber("LSB_JOBINDEX"), "]");
  for (const char* name : {"SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID",
                           "OAR_JOB_ID", "COBALT_JOBID", "PJM_JOBID", "AWS_BATCH_JOB_ID",
                           "TRAINING_JOB_NAME", "CLOUD_ML_JOB_ID", "AZUREML_RUN_ID"}) {
    if (const auto job = GetEnv(name)) return *job;
  }
  // Many other programs set JOB_ID too.
  const std::optional<std::string> job = GetEnv("JOB_ID");
  if (!job || !(GetEnv("SGE_ROOT") || GetEnv("SGE_TASK_ID") || GetEnv("SGE_O_HOST"))) return "";
  const std::optional<uint32_t> task = EnvNumber("SGE_TASK_ID");
  return task ? absl::StrCat(*job, ".", *task) : *job;
}

bool IsLive(const std::string& root, uint64_t job_id) {
  const auto job = spool::JobDir::Open(spool::JobPath(root, job_id));
  return job.ok() && (*job)->HasWriters();
}

}  // namespace

std::optional<uint32_t> RankFromEnvironment() {
  if (const auto rank = EnvNumber("RANK")) return rank;
  if (EnvNumber("HOROVOD_SIZE") > 1U && GetEnv("HOROVOD_RANK")) return EnvNumber("HOROVOD_RANK");
  if (const auto rank = RankInTfCluster()) return rank;
  if (EnvNumber("OMPI_COMM_WORLD_SIZE") > 1U) return EnvNumber("OMPI_COMM_WORLD_RANK");
  const bool has_slurm_tasks = EnvNumber("SLURM_NTASKS") > 1U;
  if (EnvNumber("PMI_SIZE") > 1U && !has_slurm_tasks) return EnvNumber("PMI_RANK");
  if (!TasksTalkToEachOther()) return std::nullopt;
  if (has_slurm_tasks) return EnvNumber(EnvNumber("PMI_SIZE") > 1U ? "PMI_RANK" : "SLURM_PROCID");
  if (const auto rank = RankOnNode()) return rank;
  return EnvNumber("JOB_COMPLETION_INDEX");
}

std::string SchedulerJobFromEnvironment() { return RepairUtf8(FindSchedulerJob(), 100); }

uint32_t SchedulerRestartsFromEnvironment() { return EnvNumber("SLURM_RESTART_COUNT").value_or(0); }

uint64_t FindJobId(const std::string& root, bool is_rank) {
  std::vector<std::string> lineage;  // This process, its parent, and so on.
  for (auto process = ReadProcess("self"); process && lineage.size() <= kMaxAncestors;
       process = ReadProcess(process->parent)) {
    lineage.push_back(process->name);
  }
  const auto ranks_of = [](const std::string& name) { return StableHash("ranks of " + name); };
  // Lightning's first process starts the others, and may have opened a writer before it had a rank.
  const bool is_started_by_a_rank = !GetEnv("RANK") && EnvNumber("LOCAL_RANK") > 0U;
  if (is_started_by_a_rank && lineage.size() > 1 && IsLive(root, StableHash(lineage[1])))
    return StableHash(lineage[1]);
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
