#include "runtime/spool/peers.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "runtime/base/clock.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"

namespace summaryd::spool {
namespace {

// A launcher answers a failure within this time. A rank that ended earlier had finished its work.
constexpr double kSlowestAnswerSeconds = 6;

// Returns 0 if they cannot be counted.
uint64_t Count(const Peers& peers) {
  if (peers.launcher == 0) return 0;
  std::array<char, 64> path{};
  char* end = path.data();
  for (const std::string_view part : {"/proc/", "/task/"})
    end = std::to_chars(std::ranges::copy(part, end).out, &path.back(), peers.launcher.load()).ptr;
  std::ranges::copy("/children", end);
  const Fd file(open(path.data(), O_RDONLY | O_CLOEXEC));
  std::array<char, 2048> pids{};
  if (read(file.get(), pids.data(), pids.size()) <= 0) return 0;
  return std::min<uint64_t>(std::ranges::count(pids, ' '), peers.most);
}

std::optional<uint64_t> FirstNumber(std::initializer_list<const char*> variables) {
  for (const char* name : variables) {
    if (const auto number = ParseUnsigned(GetEnv(name).value_or(""))) return number;
  }
  return std::nullopt;
}

}  // namespace

uint32_t PeersByEnvironment() {
  const uint64_t size =
      FirstNumber({"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "WORLD_SIZE"}).value_or(0);
  if (size < 2 || FirstNumber({"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "RANK"}) != 0U) return 0;
  std::string launcher;
  std::ifstream(absl::StrCat("/proc/", getppid(), "/comm")) >> launcher;
  // At a cancel, Slurm reaps its tasks while it signals them.
  return launcher == "slurmstepd" ? 0 : static_cast<uint32_t>(size);
}

void StartCounting(Peers& peers, uint32_t most) {
  if (most == 0) return;
  peers.most = most;
  peers.launcher = getppid();
  Recount(peers, UnixSeconds());
}

void Recount(Peers& peers, double unix_seconds) {
  const uint64_t count = Count(peers);
  if (count < peers.count && unix_seconds < peers.counted_unix_seconds + kSlowestAnswerSeconds)
    return;
  peers.count = count;
  peers.counted_unix_seconds = unix_seconds;
}

bool HasLostPeer(const Peers& peers) {
  const uint64_t count = Count(peers);
  return count > 0 && count < peers.count;
}

}  // namespace summaryd::spool
