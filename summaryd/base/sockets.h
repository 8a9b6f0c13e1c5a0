#pragma once

#include <string>

#include "absl/status/status.h"

namespace summaryd {

// Says why a server could not listen on "host:port" or "unix:path", if it could not.
absl::Status CheckCanListen(const std::string& address);

}  // namespace summaryd
