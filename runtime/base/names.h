// Checks on the names that users choose. The Writer applies them at the call, and the daemon
// again on arrival.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace summaryd {

// Tags that start with this are ours.
inline constexpr std::string_view kReservedTagPrefix = "summaryd/";
// Files in a run's folder that start with this are ours.
inline constexpr std::string_view kReservedFilePrefix = ".summaryd-";

absl::Status CheckTag(std::string_view tag);
absl::Status CheckFilenameSuffix(std::string_view suffix);

// Accepts "host:port", "[v6]:port" and "unix:path".
absl::Status CheckAddress(std::string_view address);

// `address`, with a relative unix: path made absolute, for a process that works elsewhere.
std::string AbsoluteAddress(const std::string& address);

// The host of "host:port" or "[v6]:port", without brackets.
std::string_view HostOf(std::string_view address);

// Whether `host`, a name or a literal with or without brackets, is this machine's loopback.
bool IsLoopback(std::string_view host);

// Repairs a folder's name for use in a run's name. Any folder may hold a run, so none is refused.
std::string RepairRunNamePart(std::string_view folder_name);

// A run's name: a relative path that stays below the folder that it is joined to.
class RunName {
 public:
  static absl::StatusOr<RunName> Parse(std::string_view name);

  const std::string& path() const { return path_; }

 private:
  explicit RunName(std::string path) : path_(std::move(path)) {}

  std::string path_;
};

bool IsLossTag(std::string_view tag);

}  // namespace summaryd
