// A webhook's `body`: JSON in which each {{name}} stands for a value of the message.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace summaryd {

struct BodyValues {
  std::string text, title, message, event, id, run, rule, reason, severity, state, host, link, job;
  int64_t step = 0;
};

// Fails unless the result is JSON for all values. The error quotes no more than a name.
absl::Status CheckBody(std::string_view body);

// A value is escaped for a place inside a JSON string.
std::string FillBody(std::string_view body, const BodyValues& values);

}  // namespace summaryd
