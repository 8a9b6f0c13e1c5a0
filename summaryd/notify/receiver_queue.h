#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "runtime/base/mutex.h"
#include "summaryd/notify/pacer.h"
#include "summaryd/notify/send.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd {

// One receiver's messages, with a thread of its own so that no receiver delays another. It holds
// one message for each incident at most. The journal makes it durable: see Outbox. Thread-safe.
class ReceiverQueue {
 public:
  struct Options {
    SendFunction send = Send;
    Duration first_retry = std::chrono::seconds(1);
    Duration give_up_after = std::chrono::hours(24);
  };
  // Called on the queue's thread after a try. Unless `settled`, there will be another.
  using OnTried = std::function<void(const Message& sent, const Outcome& outcome, bool settled)>;

  ReceiverQueue(Receiver receiver, Options options);
  ~ReceiverQueue() { Stop(); }

  struct Forecast {
    Duration wait;  // About how long until the first try.
    bool failing;   // The receiver's last try failed.
  };
  Forecast Submit(const std::string& key, Message message, OnTried on_tried);
  // These two do nothing if the key is not queued. A try that is under way goes on, and is
  // reported.
  Forecast Replace(const std::string& key, Message message);
  bool Withdraw(const std::string& key);

  // With other settings, what is queued is tried at once.
  void Configure(const Receiver& receiver);
  // Whether the receiver's last try failed.
  bool IsFailing() const;
  // From now on, nothing is held back for a digest.
  void Hurry();
  // Ends the try that is under way, and drops the queue without reporting it.
  void Stop();

  v1::ReceiverStatus Status() const;

 private:
  struct QueuedMessage;
  using Messages = std::list<QueuedMessage>;
  struct QueuedMessage {
    std::string key;
    Message message;
    OnTried on_tried;
    Instant submitted;
    Messages* list;  // The list that holds this message.
  };

  void Work();
  Instant NextTry() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Wakes the thread for a message that is new or has changed.
  Forecast NoteArrival(const QueuedMessage& queued) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static void Move(Messages::iterator queued, Messages& to);
  std::vector<Message> TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the calls to make once the lock is free.
  std::vector<std::function<void()>> Settle(std::vector<Message> sent, const Outcome& outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  std::atomic<bool> stopped_ = false;
  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  Receiver receiver_ ABSL_GUARDED_BY(mutex_);
  Pacer pacer_ ABSL_GUARDED_BY(mutex_);
  // New messages go ahead of failed ones, in case the receiver rejects one particular message.
  Messages fresh_ ABSL_GUARDED_BY(mutex_);
  Messages failed_ ABSL_GUARDED_BY(mutex_);
  Messages in_flight_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Messages::iterator> by_key_ ABSL_GUARDED_BY(mutex_);
  Instant digest_deadline_ ABSL_GUARDED_BY(mutex_) = Instant::max();
  bool news_ ABSL_GUARDED_BY(mutex_) = false;  // A message came after the last try began.
  bool hurry_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status gone_ ABSL_GUARDED_BY(mutex_);  // Why the receiver must not be called again.
  v1::ReceiverStatus status_ ABSL_GUARDED_BY(mutex_);
  bool is_working_ ABSL_GUARDED_BY(mutex_) = false;  // The thread ends when the queue is empty.
  std::thread thread_;
};

}  // namespace summaryd
