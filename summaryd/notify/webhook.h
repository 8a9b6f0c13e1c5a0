#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"

namespace summaryd {

// Posts `json` to `url`, and blocks for the answer. Unavailable is worth a retry; other errors are
// not. The URL is a secret, so no error holds it. Thread-safe.
using PostJson = std::function<absl::Status(const std::string& url, const std::string& json)>;

// The real one. Gives up after 5 s, and uses no proxy for loopback.
absl::Status PostOverHttp(const std::string& url, const std::string& json);

absl::Status CheckWebhookUrl(const std::string& url);

}  // namespace summaryd
