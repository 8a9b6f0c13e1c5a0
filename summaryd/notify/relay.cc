#include "summaryd/notify/relay.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/notify/payloads.h"
#include "summaryd/notify/pending.h"
#include "summaryd/notify/send.h"

namespace summaryd {
namespace {

// How much longer than its receiver's timeout a courier may take. PagerDuty may need two requests.
constexpr Duration kCourierSlack = std::chrono::seconds(30);

Outcome Failed(absl::Status status) {
  return {.status = std::move(status), .pause = {}, .answer = ""};
}

Outcome OutcomeOf(const v1::ErrandResult& result) {
  // A client must not make the status Aborted, which would have the message sent again at once.
  auto code = static_cast<absl::StatusCode>(result.code());
  if (code == absl::StatusCode::kAborted) code = absl::StatusCode::kUnavailable;
  const std::chrono::duration<double> pause(
      result.pause_seconds() > 0 ? std::min(result.pause_seconds(), 3600.0) : 0);
  return {.status = {code, Printable(result.error(), 400)},
          .pause = std::chrono::ceil<Duration>(pause),
          .answer = "",
          .put_off = {result.put_off().begin(), result.put_off().end()}};
}

Message MessageFrom(const v1::Errand::Message& given) {
  Message message;
  message.event = EventNamed(given.event());
  message.incident = given.incident();
  message.id = given.id();
  message.recipients.assign(given.recipients().begin(), given.recipients().end());
  return message;
}

}  // namespace

Outcome Relay::Send(const Receiver& receiver, std::span<const Message> messages,
                    const std::atomic<bool>& cancel) {
  v1::Errand errand;
  errand.set_receiver(receiver.name);
  for (const Message& message : messages) {
    v1::Errand::Message& out = *errand.add_messages();
    out.set_event(WordOf(message.event));
    *out.mutable_incident() = message.incident;
    out.set_id(message.id);
    out.mutable_recipients()->Add(message.recipients.begin(), message.recipients.end());
  }
  std::list<Try>::iterator attempt;
  {
    const MutexLock lock(mutex_);
    if (couriers_.empty()) return Failed(absl::AbortedError("the job is not connected"));
    const uint64_t courier = ChooseCourier(receiver, messages.front().incident);
    if (courier == 0) return Failed(absl::UnavailableError("no connected host of the job has it"));
    errand.set_id(++last_number_);
    attempt = tries_.insert(
        tries_.end(), {.courier = courier, .errand = std::move(errand), .result = std::nullopt});
  }
  wake_();
  const Instant deadline = Now() + (2 * receiver.timeout) + kCourierSlack;
  const MutexLock lock(mutex_);
  while (!attempt->result && couriers_.contains(attempt->courier) && !cancel && Now() < deadline)
    changed_.wait_for(mutex_, std::chrono::milliseconds(100));
  const Try ended = std::move(*attempt);
  tries_.erase(attempt);
  if (ended.result) return OutcomeOf(*ended.result);
  return Failed(couriers_.contains(ended.courier)
                    ? absl::UnavailableError("the job's helper did not answer")
                    : absl::AbortedError("the job's helper has left"));
}

// The process that logged the bad value is waiting for this try, so its helper is sure to be there.
uint64_t Relay::ChooseCourier(const Receiver& receiver, const v1::Incident& incident) const {
  std::pair<bool, uint64_t> best;
  for (const auto& [number, courier] : couriers_) {
    if (courier.receivers.contains(receiver.name))
      best = std::max(best, {courier.stream_id == incident.first().stream_id(), number});
  }
  return best.second;
}

uint64_t Relay::Join(uint64_t stream_id, const Config& config) {
  const MutexLock lock(mutex_);
  Courier& courier = couriers_[++last_number_];
  courier.stream_id = stream_id;
  for (const Receiver& receiver : config.receivers) courier.receivers.insert(receiver.name);
  return last_number_;
}

void Relay::Leave(uint64_t courier) {
  const MutexLock lock(mutex_);
  couriers_.erase(courier);
  changed_.notify_all();
}

bool Relay::HasCourier() const {
  const MutexLock lock(mutex_);
  return !couriers_.empty();
}

std::vector<v1::Errand> Relay::TakeErrands(uint64_t courier) {
  std::vector<v1::Errand> errands;
  const MutexLock lock(mutex_);
  for (Try& attempt : tries_) {
    if (attempt.courier == courier && !std::exchange(attempt.is_taken, true))
      errands.push_back(attempt.errand);
  }
  return errands;
}

void Relay::Answer(uint64_t courier, const v1::ErrandResult& result) {
  const MutexLock lock(mutex_);
  for (Try& attempt : tries_) {
    if (attempt.courier == courier && attempt.errand.id() == result.id()) attempt.result = result;
  }
  changed_.notify_all();
}

bool Relay::IsBusy(uint64_t courier) const {
  const MutexLock lock(mutex_);
  return std::ranges::count(tries_, courier, &Try::courier) > 0;
}

v1::ErrandResult RunErrand(const v1::Errand& errand, const Config& config,
                           const std::atomic<bool>& cancel) {
  std::vector<Message> messages;
  std::ranges::transform(errand.messages(), std::back_inserter(messages), MessageFrom);
  const auto receiver = std::ranges::find(config.receivers, errand.receiver(), &Receiver::name);
  // The daemon may only choose among the recipients that the job's config has.
  const auto is_known = [&](const std::string& to) {
    return std::ranges::count(receiver->to, to) > 0;
  };
  const bool is_valid = receiver != config.receivers.end() && !messages.empty() &&
                        std::ranges::all_of(messages.front().recipients, is_known);
  const Outcome outcome = is_valid
                              ? summaryd::Send(*receiver, messages, cancel)
                              : Failed(absl::FailedPreconditionError("the job's config lacks it"));
  v1::ErrandResult result;
  result.set_id(errand.id());
  result.set_code(outcome.status.raw_code());
  result.set_error(RepairUtf8(MessageOf(outcome.status)));
  result.set_pause_seconds(std::chrono::duration<double>(outcome.pause).count());
  result.mutable_put_off()->Add(outcome.put_off.begin(), outcome.put_off.end());
  return result;
}

}  // namespace summaryd
