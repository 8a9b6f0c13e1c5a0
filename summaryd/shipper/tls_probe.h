#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "runtime/base/credentials.h"

namespace summaryd {

// Whether a call that never reached a daemon may have failed in the TLS handshake.
bool MayBeTls(const std::string& address, const absl::Status& failure);

// gRPC says only that a handshake failed, so this makes one of its own to learn why. Returns the
// cause as Unauthenticated, or OK if it finds none. Blocks for a few seconds at most, and sends no
// token.
absl::Status ProbeTls(const std::string& address, const std::optional<Credentials>& credentials);

}  // namespace summaryd
