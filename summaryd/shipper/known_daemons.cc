#include "summaryd/shipper/known_daemons.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/spool/root.h"

namespace summaryd {
namespace {

constexpr size_t kMaxKnownDaemons = 8;
constexpr const char* kDaemonFilePrefix = "daemon-";

// The latest first.
std::vector<std::string> DaemonFiles(const std::vector<std::string>& roots) {
  std::multimap<std::filesystem::file_time_type, std::string, std::greater<>> by_time;
  for (const std::string& root : roots) {
    if (!spool::CheckOwnDirectory(root).ok()) continue;
    for (const std::string& name : ListDirectory(root).value_or(std::vector<std::string>())) {
      std::error_code ignored;
      const std::filesystem::path path = std::filesystem::path(root) / name;
      if (name.starts_with(kDaemonFilePrefix))
        by_time.emplace(last_write_time(path, ignored), path);
    }
  }
  std::vector<std::string> paths;
  for (const auto& [time, path] : by_time) paths.push_back(path);
  return paths;
}

}  // namespace

void RememberDaemon(const std::string& root, const Endpoint& endpoint) {
  const std::string text = endpoint.address + "\n" + endpoint.credentials_path;
  const std::string path = root + "/" + kDaemonFilePrefix + Hex(StableHash(text));
  if (utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0) return;
  WritePrivateFile(path, text).IgnoreError();
  const std::vector<std::string> paths = DaemonFiles({root});
  for (size_t i = kMaxKnownDaemons; i < paths.size(); ++i) unlink(paths[i].c_str());
}

std::vector<Endpoint> KnownDaemons() {
  std::vector<Endpoint> endpoints;
  for (const std::string& path : DaemonFiles(spool::RootsInUse())) {
    const std::string text = ReadSmallFile(path, 16 * kKiB).value_or("");
    if (const size_t end = text.find('\n'); end != std::string::npos)
      endpoints.push_back(
          {.address = text.substr(0, end), .credentials_path = text.substr(end + 1)});
  }
  return endpoints;
}

}  // namespace summaryd
