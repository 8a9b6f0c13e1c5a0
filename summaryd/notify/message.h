#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "summaryd/config/config.h"

namespace summaryd {

struct Message {
  enum class Event : uint8_t { kOpened, kEscalated, kRepeated, kResolved };

  Event event = Event::kOpened;
  v1::Incident incident;  // Its state is firing, unless the event is kResolved.
};

// What became of one try.
struct Outcome {
  // Unavailable is worth a retry, and NotFound means that the receiver must not be used again.
  // The message holds no secret.
  absl::Status status;
  // The receiver wants nothing more for this long.
  Duration pause{};
  // What it said, for `summaryd config test`. Never for a log: a command may print anything.
  std::string answer;
};

// Sends the messages as one, and blocks for the answer. Gives up soon after `cancel` is set.
using SendFunction = std::function<Outcome(
    const Receiver& receiver, std::span<const Message> messages, const std::atomic<bool>& cancel)>;

}  // namespace summaryd
