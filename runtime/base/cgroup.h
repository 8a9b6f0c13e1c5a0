// Reads how many processes the kernel has killed in a cgroup for lack of memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace summaryd {

// Returns the file that counts the out-of-memory kills of this process and of the processes that
// run with it. Empty if there is none. `proc` is the process's folder in /proc.
std::string FindOomKillFile(const std::string& proc = "/proc/self");

std::optional<uint64_t> ReadOomKills(const std::string& file);

}  // namespace summaryd
