#pragma once

#include "summaryd/notify/message.h"

namespace summaryd {

// The real SendFunction. Thread-safe.
Outcome Send(const Receiver& receiver, std::span<const Message> messages,
             const std::atomic<bool>& cancel);

// The rate limits of a kind of receiver.
struct RateLimits {
  size_t max_batch = 1;  // Messages that can go as one.
  Duration spacing{};    // Between two sends.
  bool read_by_people = false;
};
RateLimits RateLimitsOf(Receiver::Type type);

}  // namespace summaryd
