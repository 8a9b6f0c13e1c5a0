#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <list>
#include <thread>
#include <vector>

#include "summaryd/config/config.h"
#include "summaryd/v1/relay.pb.h"

namespace summaryd {

// Runs the errands on which a `serve` sends a helper, each on a thread of its own; see Relay. One
// courier serves all calls of a stream. Not thread-safe.
class Courier {
 public:
  // `wake` is called from another thread when an errand has its result.
  explicit Courier(std::function<void()> wake) : wake_(std::move(wake)) {}
  // Cuts short the tries that are under way.
  ~Courier() { cancel_ = true; }

  // A new call has begun, which has no use for the results of the last one.
  void StartCall(Config config);
  void Run(const v1::Errand& errand);
  std::vector<v1::ErrandResult> TakeResults();

 private:
  struct Try {
    uint64_t errand_id;  // 0 if it is of an earlier call.
    std::vector<uint64_t> message_ids;
    std::shared_future<v1::ErrandResult> result;
    std::jthread thread;
  };

  std::function<void()> wake_;
  Config config_;
  std::atomic<bool> cancel_ = false;
  std::list<Try> tries_;
};

}  // namespace summaryd
