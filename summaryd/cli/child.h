#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace summaryd::cli {

// Runs a command in our place: with our terminal and descriptors, and with each signal that is sent
// to us, once. Returns its status as from waitpid(). Call it before any thread starts.
absl::StatusOr<int> RunInForeground(std::vector<std::string> argv);

// Ends this process as the command ended.
[[noreturn]] void ExitLike(int wait_status);

}  // namespace summaryd::cli
