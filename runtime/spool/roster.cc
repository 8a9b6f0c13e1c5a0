#include "runtime/spool/roster.h"

#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"

namespace summaryd::spool {

// Hard links, so that the roster sees the stream's last step at no cost to its writer.
void AddToRoster(const std::string& stream_path) {
  const std::optional<std::string> roster = GetEnv(kRosterVariable);
  if (!roster) return;
  const std::filesystem::path stream = stream_path;
  const std::filesystem::path entry = *roster / stream.filename();
  std::error_code ignored;
  std::filesystem::create_directory(entry, ignored);
  for (const char* name : {"control", "header"})
    std::filesystem::create_hard_link(stream / name, entry / name, ignored);
}

bool AddSuccessToRoster() {
  const std::optional<std::string> roster = GetEnv(kRosterVariable);
  return roster &&
         OpenRegularFile(absl::StrCat(*roster, "/success-", getpid()), O_WRONLY | O_CREAT).ok();
}

bool HasSucceeded(const std::string& folder, uint32_t pid) {
  return access(absl::StrCat(folder, "/success-", pid).c_str(), F_OK) == 0;
}

std::vector<RosterEntry> ReadRoster(const std::string& folder) {
  std::vector<RosterEntry> entries;
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    const std::string path = absl::StrCat(folder, "/", name);
    const std::string header = ReadSmallFile(path + "/header", kMiB).value_or("");
    const std::optional<Preamble> preamble = ParsePreamble(header);
    absl::StatusOr<Mapping> mapping = Mapping::Reserve(path + "/control", 0, sizeof(StreamControl));
    if (!preamble || !mapping.ok()) continue;
    entries.push_back(
        {.header = std::string(preamble->stream_header), .mapping = *std::move(mapping)});
  }
  return entries;
}

}  // namespace summaryd::spool
