#include "summaryd/notify/courier.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "summaryd/config/words.h"

namespace summaryd {

Courier::Courier(Receiver receiver, Options options)
    : options_(std::move(options)),
      receiver_(std::move(receiver)),
      pacer_(MannersOf(receiver_.type), options_.first_retry),
      thread_([this] { Work(); }) {}

Courier::Forecast Courier::Submit(const std::string& key, Message message, OnTried on_tried) {
  const MutexLock lock(mutex_);
  const auto sends_ahead = static_cast<int64_t>(queue_.size() / pacer_.manners().max_batch);
  if (!stopped_) {
    // Ahead of what has failed, which may be what the receiver chokes on.
    queue_.insert(
        std::ranges::find_if(queue_, [](const Parcel& old) { return old.tried && !old.in_flight; }),
        {.key = key, .message = std::move(message), .on_tried = std::move(on_tried)});
  }
  news_ = true;
  changed_.notify_all();
  return {
      .wait = std::max(NextTry() - Now(), Duration()) + (sends_ahead * pacer_.manners().spacing),
      .failing = pacer_.failing()};
}

void Courier::Replace(const std::string& key, Message message) {
  const MutexLock lock(mutex_);
  const auto parcel = std::ranges::find(queue_, key, &Parcel::key);
  if (parcel != queue_.end()) parcel->message = std::move(message);
}

bool Courier::Withdraw(const std::string& key) {
  std::list<Parcel> withdrawn;  // Destroyed without the lock: a callback may own anything.
  const MutexLock lock(mutex_);
  const auto parcel = std::ranges::find(queue_, key, &Parcel::key);
  if (parcel == queue_.end() || parcel->in_flight) return false;
  withdrawn.splice(withdrawn.end(), queue_, parcel);
  return true;
}

void Courier::Configure(const Receiver& receiver) {
  const MutexLock lock(mutex_);
  if (receiver == receiver_) return;
  receiver_ = receiver;
  pacer_ = Pacer(MannersOf(receiver.type), options_.first_retry);
  gone_ = absl::OkStatus();
  status_.clear_error();
  changed_.notify_all();
}

void Courier::Hurry() {
  const MutexLock lock(mutex_);
  hurry_ = true;
  changed_.notify_all();
}

void Courier::Stop() {
  {
    const MutexLock lock(mutex_);
    if (stopped_.exchange(true)) return;
    changed_.notify_all();
  }
  thread_.join();
  std::list<Parcel> dropped;
  const MutexLock lock(mutex_);
  dropped.swap(queue_);
}

v1::ReceiverStatus Courier::Status() const {
  const MutexLock lock(mutex_);
  v1::ReceiverStatus status = status_;
  status.set_name(receiver_.name);
  status.set_type(WordOf(receiver_.type));
  status.set_pending(queue_.size());
  if (!receiver_.unusable.empty()) status.set_error(receiver_.unusable);
  return status;
}

Instant Courier::NextTry() const {
  return queue_.empty() ? Now() + std::chrono::hours(1) : pacer_.Next(news_, hurry_);
}

void Courier::Work() {
  while (true) {
    Receiver receiver;
    std::vector<Message> messages;
    Outcome outcome;
    {
      const MutexLock lock(mutex_);
      while (!stopped_ && NextTry() > Now()) changed_.wait_until(mutex_, NextTry());
      if (stopped_) return;
      for (Parcel& parcel : queue_) {
        if (messages.size() == pacer_.manners().max_batch) break;
        parcel.in_flight = true;
        messages.push_back(parcel.message);
      }
      news_ = false;
      receiver = receiver_;
      outcome.status = gone_;
    }
    if (outcome.status.ok()) outcome = options_.send(receiver, messages, stopped_);
    std::vector<std::function<void()>> reports;
    {
      const MutexLock lock(mutex_);
      if (stopped_) return;
      if (receiver == receiver_) {
        pacer_.NoteTry(Now(), outcome);
        if (absl::IsNotFound(outcome.status)) gone_ = outcome.status;
      }
      reports = Settle(std::move(messages), outcome.status);
    }
    for (const std::function<void()>& report : reports) report();
  }
}

std::vector<std::function<void()>> Courier::Settle(std::vector<Message> sent,
                                                   const absl::Status& result) {
  status_.set_error(MessageOf(result));
  const bool retry = absl::IsUnavailable(result);
  std::vector<std::function<void()>> reports;
  std::list<Parcel> failed;
  auto message = sent.begin();
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto parcel = next++;
    const bool was_sent = std::exchange(parcel->in_flight, false);
    // A receiver that is down is so for what waits behind too, whose senders need not wait to hear.
    if (!was_sent && (!retry || parcel->tried)) continue;
    const bool settled = was_sent && (!retry || Now() > parcel->submitted + options_.give_up_after);
    reports.emplace_back([on_tried = parcel->on_tried, result, settled,
                          sent = was_sent ? std::move(*message++) : parcel->message] {
      on_tried(sent, result, settled);
    });
    parcel->tried = true;
    if (settled) {
      result.ok() ? status_.set_delivered(status_.delivered() + 1)
                  : status_.set_failed(status_.failed() + 1);
      queue_.erase(parcel);
    } else if (was_sent) {
      failed.splice(failed.end(), queue_, parcel);
    }
  }
  queue_.splice(queue_.end(), failed);
  return reports;
}

}  // namespace summaryd
