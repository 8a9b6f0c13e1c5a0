#include "summaryd/notify/receiver_queue.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "summaryd/config/words.h"

namespace summaryd {

ReceiverQueue::ReceiverQueue(Receiver receiver, Options options)
    : options_(std::move(options)),
      receiver_(std::move(receiver)),
      pacer_(RateLimitsOf(receiver_.type), options_.first_retry) {}

ReceiverQueue::Forecast ReceiverQueue::Submit(const std::string& key, Message message,
                                              OnTried on_tried) {
  const MutexLock lock(mutex_);
  if (stopped_ || by_key_.contains(key)) return {.wait = {}, .failing = pacer_.failing()};
  fresh_.push_back({.key = key,
                    .message = std::move(message),
                    .on_tried = std::move(on_tried),
                    .submitted = Now(),
                    .list = &fresh_});
  by_key_[key] = std::prev(fresh_.end());
  news_ = true;
  if (!std::exchange(is_working_, true)) {
    if (thread_.joinable()) thread_.join();
    thread_ = std::thread([this] { Work(); });
  }
  return NoteArrival(fresh_.back());
}

ReceiverQueue::Forecast ReceiverQueue::Replace(const std::string& key, Message message) {
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return {.wait = {}, .failing = pacer_.failing()};
  QueuedMessage& queued = *found->second;
  // The recipients who got the last mail must not wait for the retries of those who did not.
  if (!queued.message.recipients.empty() && message.id != queued.message.id) {
    queued.submitted = Now();
    if (queued.list == &failed_) Move(found->second, fresh_);
    news_ = true;
  }
  if (message.id == queued.message.id) message.recipients = queued.message.recipients;
  queued.message = std::move(message);
  return NoteArrival(queued);
}

ReceiverQueue::Forecast ReceiverQueue::NoteArrival(const QueuedMessage& queued) {
  if (queued.message.longest_wait && queued.list == &fresh_)
    digest_deadline_ = std::min(digest_deadline_, queued.submitted + *queued.message.longest_wait);
  changed_.notify_all();
  if (queued.list == &in_flight_) return {.wait = {}, .failing = pacer_.failing()};
  const auto sends_ahead = static_cast<int64_t>((by_key_.size() - 1) / pacer_.limits().max_batch);
  return {.wait = std::max(NextTry() - Now(), Duration()) + (sends_ahead * pacer_.limits().spacing),
          .failing = pacer_.failing()};
}

void ReceiverQueue::Move(Messages::iterator queued, Messages& to) {
  to.splice(to.end(), *queued->list, queued);
  queued->list = &to;
}

bool ReceiverQueue::Withdraw(const std::string& key) {
  Messages withdrawn;  // Destroyed without the lock: a callback may own anything.
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end() || found->second->list == &in_flight_) return false;
  Move(found->second, withdrawn);
  by_key_.erase(found);
  return true;
}

void ReceiverQueue::Configure(const Receiver& receiver) {
  const MutexLock lock(mutex_);
  if (receiver == receiver_) return;
  receiver_ = receiver;
  pacer_ = Pacer(RateLimitsOf(receiver.type), options_.first_retry);
  gone_ = absl::OkStatus();
  status_.clear_error();
  changed_.notify_all();
}

bool ReceiverQueue::IsFailing() const {
  const MutexLock lock(mutex_);
  return pacer_.failing();
}

void ReceiverQueue::Hurry() {
  const MutexLock lock(mutex_);
  hurry_ = true;
  changed_.notify_all();
}

void ReceiverQueue::Stop() {
  {
    const MutexLock lock(mutex_);
    if (stopped_.exchange(true)) return;
    changed_.notify_all();
  }
  if (thread_.joinable()) thread_.join();
  Messages dropped;
  const MutexLock lock(mutex_);
  for (Messages* list : {&fresh_, &failed_, &in_flight_}) dropped.splice(dropped.end(), *list);
  by_key_.clear();
}

v1::ReceiverStatus ReceiverQueue::Status() const {
  const MutexLock lock(mutex_);
  v1::ReceiverStatus status = status_;
  status.set_name(receiver_.name);
  status.set_type(WordOf(receiver_.type));
  status.set_pending(by_key_.size());
  if (!receiver_.unusable.empty()) status.set_error(receiver_.unusable);
  return status;
}

Instant ReceiverQueue::NextTry() const {
  return std::max(pacer_.Next(news_, /*hurry=*/true),
                  std::min(pacer_.Next(news_, hurry_), digest_deadline_));
}

std::vector<Message> ReceiverQueue::TakeBatch() {
  std::vector<Message> batch;
  for (Messages* list : {&fresh_, &failed_}) {
    while (!list->empty() && batch.size() < pacer_.limits().max_batch &&
           (batch.empty() || list->front().message.recipients == batch.front().recipients)) {
      batch.push_back(list->front().message);
      Move(list->begin(), in_flight_);
    }
  }
  if (fresh_.empty()) digest_deadline_ = Instant::max();
  return batch;
}

void ReceiverQueue::Work() {
  while (true) {
    Receiver receiver;
    std::vector<Message> messages;
    Outcome outcome;
    {
      const MutexLock lock(mutex_);
      while (!stopped_ && !by_key_.empty() && NextTry() > Now())
        changed_.wait_until(mutex_, NextTry());
      is_working_ = !by_key_.empty();
      if (stopped_ || !is_working_) return;
      messages = TakeBatch();
      news_ = false;
      receiver = receiver_;
      outcome.status = gone_;
    }
    if (outcome.status.ok()) outcome = options_.send(receiver, messages, stopped_);
    std::vector<std::function<void()>> reports;
    {
      const MutexLock lock(mutex_);
      if (stopped_) return;
      if (receiver == receiver_ && !absl::IsAborted(outcome.status)) {
        pacer_.NoteTry(Now(), outcome);
        if (absl::IsNotFound(outcome.status)) gone_ = outcome.status;
      }
      reports = Settle(std::move(messages), outcome);
    }
    for (const std::function<void()>& report : reports) report();
  }
}

std::vector<std::function<void()>> ReceiverQueue::Settle(std::vector<Message> sent,
                                                         const Outcome& outcome) {
  status_.set_error(MessageOf(outcome.status));
  const bool retry = absl::IsUnavailable(outcome.status);
  std::vector<std::function<void()>> reports;
  const auto report = [&](const QueuedMessage& queued, Message message, bool settled) {
    reports.emplace_back([on_tried = queued.on_tried, message = std::move(message), outcome,
                          settled] { on_tried(message, outcome, settled); });
  };
  // If the receiver is down, report that for the queued messages too, so that no job waits for
  // them.
  while (retry && outcome.put_off.empty() && !fresh_.empty()) {
    report(fresh_.front(), fresh_.front().message, /*settled=*/false);
    Move(fresh_.begin(), failed_);
  }
  for (Message& message : sent) {
    const auto queued = in_flight_.begin();
    const bool settled = !retry || Now() > queued->submitted + options_.give_up_after;
    const bool is_superseded = queued->message.id != message.id;
    report(*queued, std::move(message), settled);
    if (settled) {
      outcome.status.ok() ? status_.set_delivered(status_.delivered() + 1)
                          : status_.set_failed(status_.failed() + 1);
      by_key_.erase(queued->key);
      in_flight_.erase(queued);
      continue;
    }
    if (!outcome.put_off.empty() && !is_superseded) queued->message.recipients = outcome.put_off;
    Move(queued, failed_);
  }
  return reports;
}

}  // namespace summaryd
