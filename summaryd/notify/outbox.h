#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "summaryd/base/executor.h"
#include "summaryd/notify/webhook.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Tells a webhook when a run's incidents open, escalate or resolve. An incident itself records what
// was delivered, so what is due survives a restart. Use only on its strand.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  struct Options {
    PostJson post = PostOverHttp;
    // Gathers tensors and ranks before an incident's first notification.
    Duration group_wait = std::chrono::milliseconds(500);
    // Doubles with each failure, up to 5 minutes.
    Duration first_retry = std::chrono::seconds(1);
  };
  // Called on the strand after each try. `settled` means that there will be no retry.
  using OnTried =
      std::function<void(const v1::Incident& sent, const absl::Status& result, bool settled)>;

  // Posts block one of the threads of `posters`, which outlives the outbox.
  Outbox(Options options, std::shared_ptr<Strand> strand, Executor& posters)
      : options_(std::move(options)), strand_(std::move(strand)), posters_(&posters) {}

  // Schedules a post if `incident` is owed one. `on_tried` must keep `incident` alive, and once a
  // post is settled must record that in it.
  void Offer(const v1::Incident& incident, const std::string& url, const OnTried& on_tried);

  // Whether each post that the job is owed has been tried at least once.
  bool AllTried(uint64_t job_id) const;
  // Whether nothing is left to post or, with `or_retrying`, nothing but retries.
  bool Quiet(bool or_retrying) const;

  // For when the strand has stopped: lets go of the callbacks.
  void Clear() { deliveries_.clear(); }

 private:
  struct Delivery {
    const v1::Incident* incident;
    std::string url;
    OnTried on_tried;
    int failures = 0;
  };

  void Schedule(const std::string& id, Duration delay);
  void Post(const std::string& id);
  void OnPosted(const v1::Incident& sent, const absl::Status& result);

  Options options_;
  std::shared_ptr<Strand> strand_;
  Executor* posters_;
  std::map<std::string, Delivery> deliveries_;  // By incident id: waiting, or in flight.
};

}  // namespace summaryd
