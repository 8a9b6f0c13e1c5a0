// Every RPC that reads a logdir: TensorBoard's, and those of `alerts` and `explain`.
#pragma once

#include <functional>
#include <string>

#include "runtime/base/clock.h"
#include "summaryd/access/access.h"

namespace summaryd {

inline constexpr const char* kListIncidents = "/summaryd.v1.Incidents/ListIncidents";
inline constexpr const char* kExplain = "/summaryd.v1.Incidents/Explain";
inline constexpr std::string_view kDataProvider = "/tensorboard.data.TensorBoardDataProvider/";

struct ReadCall {
  Caller caller;
  std::string method;  // As in gRPC.
  std::string request;
  Instant arrived = Now();
};
// Returns the encoded response. It may block, and any thread may call it.
using Reads = std::function<absl::StatusOr<std::string>(const ReadCall&)>;

// Answers as far as each caller may read. It reads nothing until the first call.
Reads ReadsOf(const std::string& logdir);

struct ReadProgress {
  uint64_t bytes_left = 0;
  uint64_t bytes = 0;
};
// Has the event files read for up to a second more.
absl::StatusOr<ReadProgress> ReadOn(const Reads& reads);

}  // namespace summaryd
