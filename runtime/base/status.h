// Small conveniences over absl::Status.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

#define SUMMARYD_RETURN_IF_ERROR(expression)                                  \
  do {                                                                        \
    if (absl::Status returned_status = (expression); !returned_status.ok()) { \
      return returned_status;                                                 \
    }                                                                         \
  } while (false)

#define SUMMARYD_JOIN_INNER(a, b) a##b
#define SUMMARYD_JOIN(a, b) SUMMARYD_JOIN_INNER(a, b)

// Declares or assigns `target` from an absl::StatusOr, or returns its error.
#define SUMMARYD_ASSIGN_OR_RETURN(target, expression)                                           \
  auto SUMMARYD_JOIN(result_, __LINE__) = (expression);                                         \
  if (!SUMMARYD_JOIN(result_, __LINE__).ok()) return SUMMARYD_JOIN(result_, __LINE__).status(); \
  target = *std::move(SUMMARYD_JOIN(result_, __LINE__))  // NOLINT(bugprone-macro-parentheses)

namespace summaryd {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// "cannot <action> <path>: <what `error` means>".
inline absl::Status SystemError(std::string_view action, std::string_view path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrFormat("cannot %s %s", action, path));
}

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

}  // namespace summaryd
