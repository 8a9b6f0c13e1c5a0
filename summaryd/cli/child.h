#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace summaryd::cli {

struct CommandEnd {
  pid_t pid = 0;
  int status = 0;  // As from waitpid().
  // The latest notice signal that was sent to us, or 0, and when it came.
  int notice_signal = 0;
  double notice_unix_seconds = 0;
};

// Runs a command in our place: with our terminal and descriptors, and with each signal that is sent
// to us, once. Call it before any thread starts. `look` is called with the command's pid about each
// second, for as long as it returns true.
absl::StatusOr<CommandEnd> RunInForeground(std::vector<std::string> argv,
                                           std::function<bool(pid_t)> look = nullptr);

// Ends this process as the command ended.
[[noreturn]] void ExitLike(int wait_status);

}  // namespace summaryd::cli
