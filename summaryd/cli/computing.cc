#include "summaryd/cli/computing.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"

namespace summaryd::cli {
namespace {

constexpr double kLongSeconds = 8;
constexpr double kManyReadsPerCpuSecond = 50;
constexpr double kWeightWhileReading = 1.0 / 8;

uint64_t ReadCallsOf(pid_t pid) {
  std::ifstream io(absl::StrCat("/proc/", pid, "/io"));
  for (std::string line; std::getline(io, line);) {
    if (line.starts_with("syscr: ")) return ParseUnsigned(line.substr(7)).value_or(0);
  }
  return 0;
}

std::map<pid_t, ComputingTimer::Usage> UsageOfTree(pid_t root) {
  std::multimap<pid_t, pid_t> children;
  std::map<pid_t, uint64_t> ticks;
  for (const std::string& name : ListDirectory("/proc").value_or(std::vector<std::string>())) {
    const std::optional<uint64_t> pid = ParseUnsigned(name);
    std::string line;
    if (!pid || !std::getline(std::ifstream("/proc/" + name + "/stat"), line)) continue;
    // After the name come the state and the parent, and later the user and system times.
    const std::vector<std::string> fields = absl::StrSplit(line.substr(line.rfind(')') + 1), ' ');
    if (fields.size() < 14) continue;
    const auto number = [&](size_t index) { return ParseUnsigned(fields[index]).value_or(0); };
    children.emplace(number(2), *pid);
    ticks[static_cast<pid_t>(*pid)] = number(12) + number(13);
  }
  const auto ticks_per_second = static_cast<double>(sysconf(_SC_CLK_TCK));
  std::map<pid_t, ComputingTimer::Usage> tree;
  for (std::vector<pid_t> waiting = {root}; !waiting.empty();) {
    const pid_t pid = waiting.back();
    waiting.pop_back();
    if (tree.contains(pid)) continue;
    tree[pid] = {.cpu_seconds = static_cast<double>(ticks[pid]) / ticks_per_second,
                 .reads = ReadCallsOf(pid)};
    for (auto [child, end] = children.equal_range(pid); child != end; ++child)
      waiting.push_back(child->second);
  }
  return tree;
}

}  // namespace

bool ComputingTimer::HasComputedLong(pid_t command) {
  const Instant before = std::exchange(looked_at_, Now());
  const double passed = std::chrono::duration<double>(looked_at_ - before).count();
  std::map<pid_t, Usage> now = UsageOfTree(command);
  double most = 0;
  for (const auto& [pid, usage] : now) {
    const Usage& earlier = usage_[pid];
    const double cpu_seconds = usage.cpu_seconds - earlier.cpu_seconds;
    const bool is_reading =
        static_cast<double>(usage.reads - earlier.reads) > kManyReadsPerCpuSecond * cpu_seconds;
    most = std::max(most, std::min(cpu_seconds, passed) * (is_reading ? kWeightWhileReading : 1));
  }
  usage_ = std::move(now);
  seconds_ += most;
  return seconds_ >= kLongSeconds;
}

}  // namespace summaryd::cli
