#include "summaryd/notify/outbox.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/silences.h"

namespace summaryd {
namespace {

using Event = Message::Event;
using v1::Incident;

// How soon a removed silence is noticed, and an idle run is let go.
constexpr Duration kLongestSleep = std::chrono::seconds(2);
// A job that has ended has nothing to add but what is already on its way.
constexpr Duration kLastGathering = std::chrono::milliseconds(500);
// A lost host cannot end its incident, so its reminders end by themselves.
constexpr double kLostIsLiveSeconds = 24 * 3600;

std::pair<double, Incident*> KeyOf(Incident* incident) {
  return {incident->opened_unix_seconds(), incident};
}

}  // namespace

void Outbox::Adopt(const std::vector<Incident*>& incidents) {
  for (Incident* incident : incidents) active_.try_emplace(KeyOf(incident));
}

void Outbox::Review() {
  Adopt(book_->Changed());
  Round round = {.silences = std::nullopt, .wake = Now() + kLongestSleep};
  for (auto entry = active_.begin(); entry != active_.end();) {
    const bool again = ReviewIncident(*entry->first.second, entry->second, round);
    entry = again ? std::next(entry) : active_.erase(entry);
  }
  if (active_.empty() || (timer_ && *timer_ <= round.wake)) return;
  timer_ = round.wake;
  host_->Scheduler()(round.wake - Now(), [this, wake = round.wake] {
    if (timer_ == wake) timer_.reset();
  });
}

bool Outbox::ReviewIncident(Incident& incident, Slots& slots, Round& round) {
  const std::shared_ptr<const Policy> policy = host_->PolicyOf(incident.job_id());
  if (!policy) return false;
  if (const std::string link = host_->Link(policy->config);
      !link.empty() && link != incident.link()) {
    book_->Edit(incident).set_link(link);
  }
  // A courier that a new config retired has dropped its queue.
  std::erase_if(slots, [&](const auto& slot) {
    const auto courier = policy->couriers.find(slot.first);
    return courier == policy->couriers.end() ||
           (slot.second.courier && slot.second.courier != courier->second);
  });

  for (const Incident::Delivery& delivery : incident.deliveries()) {
    if (!policy->couriers.contains(delivery.receiver()))
      SetPending(incident, delivery.receiver(), false);
  }

  const double now = UnixSeconds();
  const bool live = incident.reason() == Incident::REASON_LOST
                        ? now < incident.updated_unix_seconds() + kLostIsLiveSeconds
                        : book_->IsLive(incident);
  for (const Receiver& receiver : policy->config.receivers) {
    const std::optional<Owed> owed = OwedTo(receiver, incident, live);
    const bool due = owed && owed->due_unix_seconds <= now;
    std::optional<Event> event = due ? std::optional(owed->event) : std::nullopt;
    if (due && event != Event::kResolved && IsMuted(incident, round)) {
      event = DespiteSilence(receiver, incident, now);
    }
    if (event) {
      Advance(incident, receiver, *event, *policy, slots[receiver.name], round);
      continue;
    }
    Cancel(incident, receiver.name, slots);
    if (owed && !due) {
      const std::chrono::duration<double> wait(std::min(owed->due_unix_seconds - now, 60.0));
      round.wake = std::min(round.wake, Now() + std::chrono::ceil<Duration>(wait));
    }
  }
  return !slots.empty() || (live && incident.state() == Incident::STATE_FIRING &&
                            incident.severity() >= Incident::SEVERITY_WARNING);
}

bool Outbox::IsMuted(Incident& incident, Round& round) {
  // What came and went during a silence is not brought up afterwards.
  if (incident.state() == Incident::STATE_RESOLVED && !incident.silenced_by().empty()) return true;
  if (!round.silences) round.silences = host_->Silences();
  const auto silence = std::ranges::find_if(
      *round.silences, [&](const v1::Silence& candidate) { return Mutes(candidate, incident); });
  const std::string id = silence == round.silences->end() ? "" : silence->id();
  if (id != incident.silenced_by()) book_->Edit(incident).set_silenced_by(id);
  return !id.empty();
}

void Outbox::Advance(Incident& incident, const Receiver& receiver, Event event,
                     const Policy& policy, Slot& slot, Round& round) {
  if (event != Event::kRepeated) SetPending(incident, receiver.name, true);
  const Instant now = Now();
  if (slot.courier) {
    slot.courier->Replace(incident.id(), MakeMessage(event, incident));
  } else {
    Duration wait = policy.config.group_wait;
    if (incident.reason() != Incident::REASON_LOST && !book_->IsLive(incident)) {
      wait = std::min(wait, kLastGathering);
    }
    const bool first =
        DeliveryOf(incident, receiver.name).severity() == Incident::SEVERITY_UNSPECIFIED;
    if (const Instant due = slot.since + wait; first && due > now && !host_->draining()) {
      round.wake = std::min(round.wake, due);
      slot.awaited_until = due - now <= patience_.to_start ? Instant::max() : Instant();
      return;
    }
    slot.courier = policy.couriers.at(receiver.name);
    const auto on_tried = [this, &incident, name = receiver.name, later = host_->Scheduler()](
                              const Message& sent, const absl::Status& result, bool settled) {
      later({}, [=, this, &incident] { OnTried(incident, name, sent, result, settled); });
    };
    const Courier::Forecast forecast =
        slot.courier->Submit(incident.id(), MakeMessage(event, incident), on_tried);
    slot.awaited_until = patience_.in_all ? now + *patience_.in_all : Instant::max();
    if (event == Event::kRepeated || forecast.wait > patience_.to_start ||
        (forecast.failing && patience_.in_all)) {
      slot.awaited_until = {};
    }
  }
  if (!slot.tried && slot.awaited_until > now)
    round.wake = std::min(round.wake, slot.awaited_until);
}

void Outbox::Cancel(Incident& incident, const std::string& receiver, Slots& slots) {
  const auto slot = slots.find(receiver);
  if (slot != slots.end()) {
    // One that cannot be withdrawn is about to be reported.
    if (slot->second.courier && !slot->second.courier->Withdraw(incident.id())) return;
    slots.erase(slot);
  }
  SetPending(incident, receiver, false);
}

void Outbox::SetPending(Incident& incident, const std::string& receiver, bool pending) {
  if (DeliveryOf(incident, receiver).pending() == pending) return;
  Incident::Delivery& delivery = MutableDeliveryOf(book_->Edit(incident), receiver);
  delivery.set_pending(pending);
  if (pending) delivery.set_embedded(host_->embedded());
}

void Outbox::OnTried(Incident& incident, const std::string& receiver, const Message& sent,
                     const absl::Status& result, bool settled) {
  Incident::Delivery& delivery = MutableDeliveryOf(incident, receiver);
  const bool news = delivery.error() != MessageOf(result);
  // Journalling each of Alertmanager's renewals would only make the journal grow.
  const bool routine =
      sent.event == Event::kRepeated && UnixSeconds() - delivery.told_unix_seconds() < 300;
  if (news || (settled && !routine)) book_->Edit(incident);
  delivery.set_error(MessageOf(result));
  if (!result.ok() && (news || settled)) {
    const std::string who =
        receiver == kDefaultWebhook ? "the webhook" : "receiver " + Quoted(receiver);
    host_->Warn(incident.job_id(), "receiver " + receiver + " " + incident.id(),
                absl::StrFormat("incident %s did not reach %s: %s%s", incident.id(), who,
                                result.message(), settled ? "" : "; will retry"));
  }
  Slots& slots = active_[KeyOf(&incident)];
  if (!settled) {
    if (slots.contains(receiver)) slots[receiver].tried = true;
    return;
  }
  slots.erase(receiver);
  delivery.set_severity(sent.incident.severity());
  delivery.set_alarms(sent.incident.alarms());
  delivery.set_resolved(sent.event == Event::kResolved);
  delivery.set_told_unix_seconds(UnixSeconds());
  delivery.set_pending(false);
}

void Outbox::ForgetRefusals() {
  for (const auto& [key, slots] : active_) {
    for (Incident::Delivery& delivery : *key.second->mutable_deliveries()) {
      if (delivery.error().empty() || slots.contains(delivery.receiver())) continue;
      book_->Edit(*key.second);
      delivery.clear_severity();
      delivery.clear_error();
    }
  }
}

bool Outbox::AllTried(uint64_t job_id) const {
  const Instant now = Now();
  return std::ranges::all_of(active_, [&](const auto& entry) {
    return entry.first.second->job_id() != job_id ||
           std::ranges::all_of(entry.second, [&](const auto& slot) {
             return slot.second.tried || slot.second.awaited_until <= now;
           });
  });
}

bool Outbox::Quiet(bool or_retrying) const {
  return std::ranges::all_of(active_, [&](const auto& entry) {
    return std::ranges::all_of(entry.second,
                               [&](const auto& slot) { return or_retrying && slot.second.tried; });
  });
}

}  // namespace summaryd
