#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/base/mutex.h"
#include "summaryd/notify/message.h"
#include "summaryd/v1/relay.pb.h"

namespace summaryd {

// Has the helpers of one job send the messages for that job's own receivers. Each call of a Shipper
// that brought the job's config is a *courier*, and each try goes to one of them. Thread-safe.
class Relay {
 public:
  // `wake` is called from Send() when a courier has an errand to take.
  explicit Relay(std::function<void()> wake) : wake_(std::move(wake)) {}

  // A SendFunction. It is Aborted if the job has no courier, or if the courier leaves meanwhile.
  Outcome Send(const Receiver& receiver, std::span<const Message> messages,
               const std::atomic<bool>& cancel);

  // Returns the courier's number. `config` is the one that it brought.
  uint64_t Join(uint64_t stream_id, const Config& config);
  void Leave(uint64_t courier);
  bool HasCourier() const;

  std::vector<v1::Errand> TakeErrands(uint64_t courier);
  void Answer(uint64_t courier, const v1::ErrandResult& result);
  // Whether the courier has yet to answer an errand.
  bool IsBusy(uint64_t courier) const;

 private:
  struct Courier {
    uint64_t stream_id;
    std::set<std::string> receivers;
  };
  struct Try {
    uint64_t courier;
    v1::Errand errand;
    bool is_taken = false;
    std::optional<v1::ErrandResult> result;
  };

  // 0 if no courier has that receiver.
  uint64_t ChooseCourier(const Receiver& receiver, const v1::Incident& incident) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::function<void()> wake_;
  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;  // Of couriers and of errands.
  std::map<uint64_t, Courier> couriers_ ABSL_GUARDED_BY(mutex_);
  std::list<Try> tries_ ABSL_GUARDED_BY(mutex_);
};

// The courier's side: makes the try that an errand asks for, with the job's real config.
v1::ErrandResult RunErrand(const v1::Errand& errand, const Config& config,
                           const std::atomic<bool>& cancel);

}  // namespace summaryd
