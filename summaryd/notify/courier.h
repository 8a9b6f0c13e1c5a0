#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <string>
#include <thread>

#include "runtime/base/mutex.h"
#include "summaryd/notify/pacer.h"
#include "summaryd/notify/send.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd {

// One receiver's queue, with a thread of its own so that no receiver delays another. It holds one
// message for each incident at most. What makes it durable is the journal: see Outbox. Thread-safe.
class Courier {
 public:
  struct Options {
    SendFunction send = Send;
    Duration first_retry = std::chrono::seconds(1);
    Duration give_up_after = std::chrono::hours(24);
  };
  // Called on the courier's thread after a try. Unless `settled`, there will be another.
  using OnTried =
      std::function<void(const Message& sent, const absl::Status& result, bool settled)>;

  Courier(Receiver receiver, Options options);
  ~Courier() { Stop(); }

  struct Forecast {
    Duration wait;  // About how long until the first try.
    bool failing;   // The receiver's last try failed.
  };
  Forecast Submit(const std::string& key, Message message, OnTried on_tried);
  // These do nothing if the key is not queued. A try that is under way goes on, and is reported.
  void Replace(const std::string& key, Message message);
  bool Withdraw(const std::string& key);

  // With other settings, what is queued is tried at once.
  void Configure(const Receiver& receiver);
  // From now on, nothing is held back for a digest.
  void Hurry();
  // Ends the try that is under way, and drops the queue without a word.
  void Stop();

  v1::ReceiverStatus Status() const;

 private:
  struct Parcel {
    std::string key;
    Message message;
    OnTried on_tried;
    Instant submitted = Now();
    bool tried = false;
    bool in_flight = false;
  };

  void Work();
  Instant NextTry() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the calls to make once the lock is free.
  std::vector<std::function<void()>> Settle(std::vector<Message> sent, const absl::Status& result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  std::atomic<bool> stopped_ = false;
  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  Receiver receiver_ ABSL_GUARDED_BY(mutex_);
  Pacer pacer_ ABSL_GUARDED_BY(mutex_);
  std::list<Parcel> queue_ ABSL_GUARDED_BY(mutex_);
  bool news_ ABSL_GUARDED_BY(mutex_) = false;  // A parcel came after the last try began.
  bool hurry_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status gone_ ABSL_GUARDED_BY(mutex_);  // Why the receiver must not be called again.
  v1::ReceiverStatus status_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace summaryd
