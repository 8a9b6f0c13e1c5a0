#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "summaryd/config/config.h"

namespace summaryd {

struct Message {
  // kUpdated is a follow-up, which names the tensors that have joined since the last message.
  enum class Event : uint8_t { kOpened, kEscalated, kRepeated, kResolved, kUpdated };

  Event event = Event::kOpened;
  v1::Incident incident;  // Its state is firing, unless the event is kResolved.
  uint64_t id = 0;        // The same for each try of one message.
  // For a mail that some recipients already have: the others. Empty: all.
  std::vector<std::string> recipients;
  // The longest that it may wait for a digest. Unset: as long as any other message.
  std::optional<Duration> longest_wait;
};

// What became of one try.
struct Outcome {
  // Unavailable is worth a retry, and NotFound means that the receiver must not be used again.
  // Aborted means that there was no try, since a Relay has lost its courier. The message holds no
  // secret.
  absl::Status status;
  // The receiver wants nothing more for this long.
  Duration pause{};
  // What it said, for `summaryd config test`. Never for a log: a command may print anything.
  std::string answer;
  // If a mail server took the mail for some recipients, and put off others: those others.
  std::vector<std::string> put_off = {};  // NOLINT(readability-redundant-member-init): rarely set
};

// Sends the messages as one, and blocks for the answer. Gives up soon after `cancel` is set.
using SendFunction = std::function<Outcome(
    const Receiver& receiver, std::span<const Message> messages, const std::atomic<bool>& cancel)>;

}  // namespace summaryd
