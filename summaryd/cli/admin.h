// Calls that need an admin's rights.
#pragma once

#include <chrono>
#include <string>

#include "absl/status/statusor.h"

namespace summaryd::cli {

// The daemon that the user means: `given`, else that of the credentials. Empty if there is neither.
std::string ChosenAddress(const std::string& given);

// Uses the credentials if there are any. Without them it falls back on the daemon's Unix socket, if
// the daemon is this user's on this host.
absl::StatusOr<std::string> CallAsAdmin(const std::string& address, const std::string& method,
                                        const std::string& request,
                                        std::chrono::milliseconds timeout);

}  // namespace summaryd::cli
