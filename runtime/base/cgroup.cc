#include "runtime/base/cgroup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

bool ListsMemory(const std::string& controllers) {
  return absl::StrContains("," + controllers + ",", ",memory,");
}

struct MemoryCgroup {
  std::filesystem::path path;
  bool is_v1 = false;
};

MemoryCgroup MemoryCgroupOf(const std::string& proc) {
  MemoryCgroup found;
  std::ifstream file(proc + "/cgroup");
  for (std::string line; !found.is_v1 && std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && (fields[1].empty() || ListsMemory(fields[1])))
      found = {.path = fields[2], .is_v1 = !fields[1].empty()};
  }
  return found;
}

// In v2 a cgroup counts the kills below it too, and has the file only if its parent has enabled the
// controller. Slurm gives each task a cgroup, and one task's kill ends the whole step.
std::string OomKillFileOfV2(std::filesystem::path folder, const std::filesystem::path& below) {
  std::string found = ReadOomKills(folder / "memory.events") ? folder / "memory.events" : "";
  for (const std::filesystem::path& part : below) {
    folder /= part;
    if (ReadOomKills(folder / "memory.events")) found = folder / "memory.events";
    if (part.string().starts_with("step_")) break;
  }
  return found;
}

}  // namespace

std::string FindOomKillFile(const std::string& proc) {
  const MemoryCgroup cgroup = MemoryCgroupOf(proc);
  std::ifstream mounts(proc + "/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (!absl::StrContains(line, cgroup.is_v1 ? " - cgroup " : " - cgroup2 ")) continue;
    // Fields 3 and 4 are the cgroup that is mounted and its mount point; see proc(5).
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5 || (cgroup.is_v1 && !ListsMemory(fields.back()))) continue;
    const std::filesystem::path below = cgroup.path.lexically_relative(fields[3]);
    if (below.empty() || *below.begin() == "..") continue;
    // In v1 only the victim's own cgroup counts the kill, whichever ancestor has the limit.
    const std::filesystem::path file = cgroup.is_v1
                                           ? (fields[4] / below / "memory.oom_control").string()
                                           : OomKillFileOfV2(fields[4], below);
    if (ReadOomKills(file)) return file.lexically_normal();
  }
  return "";
}

std::optional<uint64_t> ReadOomKills(const std::string& file) {
  constexpr std::string_view kKey = "oom_kill ";
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kKey)) return ParseUnsigned(line.substr(kKey.size()));
  }
  return std::nullopt;
}

}  // namespace summaryd
