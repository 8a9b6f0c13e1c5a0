#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/limits.h"

namespace summaryd {

// Keeps one client from using up the daemon. It limits the streams that a connection has open, and
// how many of its requests the workers handle at once. Thread-safe.
class ClientGate {
 public:
  struct Limits {
    size_t streams = kMaxOpenStreams;
    size_t streams_per_client = kMaxOpenStreamsPerClient;
    size_t turns_per_client = 4;  // Half of the workers.
  };

  // A Place or a Turn counts against the limit until its last copy is destroyed. It may outlive the
  // gate.
  using Place = std::shared_ptr<void>;
  using Turn = std::shared_ptr<void>;

  explicit ClientGate(const Limits& limits);

  // A place for one open stream.
  absl::StatusOr<Place> Admit(const std::string& client);

  // Calls `start`, which must not block, now or when one of the client's turns ends.
  void AwaitTurn(const std::string& client, std::function<void(Turn)> start);

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace summaryd
