#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/mutex.h"
#include "summaryd/config/config.h"
#include "summaryd/notify/receiver_queue.h"

namespace summaryd {

// A config that is in force.
struct Policy {
  Config config;
  std::map<std::string, std::shared_ptr<ReceiverQueue>> queues;  // By the receiver's name.
};

// A daemon's configs, by key. `serve` has one, under the empty key; the embedded daemon has one for
// each file and webhook that its jobs name. Thread-safe.
class Policies {
 public:
  explicit Policies(ReceiverQueue::Options options) : options_(std::move(options)) {}
  ~Policies() { Stop(); }

  // A receiver whose name stays keeps its queue. May block for a second.
  void Set(const std::string& key, Config config);
  // The defaults for a key that was never set. The result is the same object until it changes.
  std::shared_ptr<const Policy> Get(const std::string& key) const;
  bool Has(const std::string& key) const { return Get(key) != defaults_; }

  // Puts in force a config that only its caller uses, and whose messages go through `send`. It
  // takes over the queues of `old`, if that is set, and ends some time after the caller has dropped
  // it.
  std::shared_ptr<const Policy> Relayed(const std::shared_ptr<const Policy>& old, Config config,
                                        SendFunction send);

  // For configs that do not say where TensorBoard is.
  void SetTensorBoardUrl(const std::string& url);
  std::string TensorBoardUrl(const Config& config) const;
  // Where readers reach this daemon. Empty if they cannot.
  void SetAddress(const std::string& address);
  std::string Address() const;

  std::vector<v1::ReceiverStatus> Status() const;
  // Calls Hurry() on every queue.
  void Hurry();
  void Stop();

 private:
  std::vector<std::shared_ptr<ReceiverQueue>> Queues(bool with_relayed) const;

  const ReceiverQueue::Options options_;
  const std::shared_ptr<const Policy> defaults_ = std::make_shared<Policy>();
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<const Policy>> policies_ ABSL_GUARDED_BY(mutex_);
  // They are kept here because a queue must not be destroyed on its own thread.
  std::vector<std::shared_ptr<const Policy>> relayed_ ABSL_GUARDED_BY(mutex_);
  std::string tensorboard_url_ ABSL_GUARDED_BY(mutex_);
  std::string address_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
