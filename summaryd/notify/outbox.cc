#include "summaryd/notify/outbox.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/silences.h"
#include "summaryd/notify/payloads.h"

namespace summaryd {
namespace {

using Event = Message::Event;
using std::chrono_literals::operator""ms;
using v1::Incident;

// How soon a removed silence is noticed, and an idle run is let go.
constexpr Duration kLongestSleep = 2000ms;
// The default group_wait gathers a job's ranks. A job of one process needs only the time to log the
// rest of a step, and must not wait longer, since a dying container takes its helper along.
constexpr Duration kGroupWaitForRanks = 500ms;
constexpr Duration kGroupWaitForOneProcess = 10ms;
// If the only reports are from ranks that received a bad value, the rank that made it is probably
// replaying its step. The first message waits this long for that rank.
constexpr Duration kWaitForReplay = 20'000ms;
// A logging call waits 2 s at most, so it does not wait for a try that is further off than this.
constexpr Duration kLongestLeadForCall = 1500ms;
// A lost host cannot end its incident, so its reminders end by themselves.
constexpr double kLostIsLiveSeconds = 24 * 3600;

// A process waits only 2 s in a minute for its alerts. So each message of the last minute halves
// the wait of the next, and together they leave time for the gravest.
Duration DefaultWaitForRanks(Ledger& ledger, const Incident& incident) {
  Duration wait = kGroupWaitForRanks;
  for (const Incident* other : ledger.index().All(IncidentIndex::List::OfJob(incident.job_id()))) {
    const double age = incident.opened_unix_seconds() - other->opened_unix_seconds();
    if (age > 0 && age < 60 && other->severity() >= Incident::SEVERITY_WARNING) wait /= 2;
  }
  return std::max(wait, kGroupWaitForOneProcess);
}

std::string NameOfReceiver(const std::string& receiver) {
  return receiver == kDefaultWebhook ? "the webhook" : "receiver " + Quoted(receiver);
}

}  // namespace

void Outbox::AddLinks(const Incident& incident) {
  const std::shared_ptr<const Policy> policy = host_->PolicyOf(incident.job_id());
  if (!policy) return;
  const std::string link = host_->Link(policy->config, incident.id());
  const std::string flags = host_->ExplainFlags();
  if ((link.empty() || link == incident.link()) && flags == incident.explain_flags()) return;
  IncidentIndex& index = ledger_->index();
  Incident& edited =
      index.Edit(*index.Latest(IncidentIndex::List::OfJob(incident.job_id()),
                               [&](const Incident& one) { return &one == &incident; }));
  if (!link.empty()) edited.set_link(link);
  edited.set_explain_flags(flags);
}

void Outbox::Include(Incident& incident) {
  to_review_.emplace(incident.opened_unix_seconds(), &incident);
}

void Outbox::IncludeActive() {
  for (const auto& [incident, entry] : active_) Include(*incident);
}

void Outbox::Review() {
  for (Incident* incident : ledger_->index().changed()) Include(*incident);
  for (const Instant now = Now(); !wakes_.empty() && wakes_.begin()->first <= now;
       wakes_.erase(wakes_.begin()))
    Include(*wakes_.begin()->second);
  silences_.reset();
  for (const auto& [opened, incident] : std::exchange(to_review_, {})) {
    Entry& entry = active_[incident];
    wakes_.erase({std::exchange(entry.wake, Instant::max()), incident});
    ReviewIncident(*incident, entry);
    std::set<Incident*>& awaited = awaited_[incident->job_id()];
    awaited.erase(incident);
    for (const auto& [receiver, slot] : entry.slots) {
      if (slot.tried || slot.awaited_until <= Now()) continue;
      awaited.insert(incident);
      entry.wake = std::min(entry.wake, slot.awaited_until);
    }
    if (awaited.empty()) awaited_.erase(incident->job_id());
    if (entry.wake != Instant::max()) {
      wakes_.emplace(entry.wake, incident);
    } else if (entry.slots.empty()) {
      active_.erase(incident);
    }
  }
  SetTimer();
}

void Outbox::SetTimer() {
  if (active_.empty()) return;
  const Instant wake =
      std::min(Now() + kLongestSleep, wakes_.empty() ? Instant::max() : wakes_.begin()->first);
  if (timer_ && *timer_ <= wake) return;
  timer_ = wake;
  host_->Scheduler()(wake - Now(), [this, wake] {
    if (timer_ == wake) timer_.reset();
  });
}

void Outbox::ReviewIncident(Incident& incident, Entry& entry) {
  const std::shared_ptr<const Policy> policy = host_->PolicyOf(incident.job_id());
  if (!policy) {
    std::erase_if(entry.slots, [](const auto& slot) { return !slot.second.queue; });
    return;
  }
  AddLinks(incident);
  // A queue that a new config retired has dropped its messages.
  std::erase_if(entry.slots, [&](const auto& slot) {
    const auto queue = policy->queues.find(slot.first);
    return queue == policy->queues.end() ||
           (slot.second.queue && slot.second.queue != queue->second);
  });
  for (const Incident::Delivery& delivery : incident.deliveries()) {
    if (!policy->queues.contains(delivery.receiver()))
      SetPending(incident, delivery.receiver(), false);
  }
  const bool live = incident.reason() == Incident::REASON_LOST
                        ? UnixSeconds() < incident.updated_unix_seconds() + kLostIsLiveSeconds
                        : ledger_->IsLive(incident);
  for (const Receiver& receiver : policy->config.receivers)
    ReviewReceiver(incident, receiver, *policy, live, entry);
}

void Outbox::ReviewReceiver(Incident& incident, const Receiver& receiver, const Policy& policy,
                            bool live, Entry& entry) {
  const double now = UnixSeconds();
  std::optional<PendingNotification> pending = PendingFor(receiver, incident, live, now);
  if (pending && host_->IsToldElsewhere(incident, receiver)) pending.reset();
  if (pending && pending->due_unix_seconds > now) {
    const std::chrono::duration<double> wait(std::min(pending->due_unix_seconds - now, 3600.0));
    entry.wake = std::min(entry.wake, Now() + std::chrono::ceil<Duration>(wait));
    // A restarted daemon has to take up a follow-up or a resolve, but no reminder.
    Cancel(incident, receiver.name, entry,
           /*keep_pending=*/pending->event != Event::kRepeated ||
               FollowUpDue(DeliveryOf(incident, receiver.name), incident, live));
    return;
  }
  if (pending && pending->event != Event::kResolved && IsMuted(incident)) {
    if (live && incident.state() == Incident::STATE_FIRING)
      entry.wake = std::min(entry.wake, Now() + kLongestSleep);
    const std::optional<Event> event = DespiteSilence(receiver, incident, now);
    pending = event ? std::optional(PendingNotification{.event = *event}) : std::nullopt;
  }
  if (!pending) {
    Cancel(incident, receiver.name, entry, /*keep_pending=*/false);
  } else if (receiver.awaits_settings) {
    SetPending(incident, receiver.name, true);
  } else {
    Advance(incident, receiver, *pending, policy, live, entry);
  }
}

bool Outbox::IsMuted(Incident& incident) {
  // An incident that opened and resolved during a silence is never sent.
  if (incident.state() == Incident::STATE_RESOLVED && !incident.silenced_by().empty()) return true;
  if (!silences_) silences_ = host_->Silences();
  const auto silence = std::ranges::find_if(
      *silences_, [&](const v1::Silence& candidate) { return Mutes(candidate, incident); });
  const std::string id = silence == silences_->end() ? "" : silence->id();
  if (id != incident.silenced_by()) {
    ledger_->index().Edit(incident).set_silenced_by(id);
    if (!id.empty())
      spdlog::info("incident {} is held back: {}", incident.id(), Describe(*silence));
  }
  return !id.empty();
}

Duration Outbox::GroupWait(const Incident& incident, const Config& config, bool live) const {
  const bool has_ranks = host_->HasRanks(incident.job_id());
  Duration wait = config.group_wait.value_or(has_ranks ? DefaultWaitForRanks(*ledger_, incident)
                                                       : kGroupWaitForOneProcess);
  if (incident.first().watched().replay() == v1::Watched::REPLAY_RECEIVED)
    wait = std::max(wait, kWaitForReplay);
  // A job that has ended has nothing to add but what is already on its way.
  return live ? wait : std::min(wait, kGroupWaitForRanks);
}

void Outbox::Advance(Incident& incident, const Receiver& receiver,
                     const PendingNotification& pending, const Policy& policy, bool live,
                     Entry& entry) {
  if (pending.event != Event::kRepeated) SetPending(incident, receiver.name, true);
  Slot& slot = entry.slots[receiver.name];
  const std::shared_ptr<ReceiverQueue>& queue = policy.queues.at(receiver.name);
  const bool is_alarm = pending.event == Event::kOpened || pending.event == Event::kEscalated;
  const Instant now = Now();
  const bool first =
      DeliveryOf(incident, receiver.name).severity() == Incident::SEVERITY_UNSPECIFIED;
  if (const Instant due = slot.since + GroupWait(incident, policy.config, live);
      !slot.queue && first && due > now && !host_->draining()) {
    entry.wake = std::min(entry.wake, due);
    slot.awaited_until = due - now <= exit_wait_.to_start ? Instant::max() : Instant();
    // A config may ask to gather what one process logs next, and that process must then go on.
    const Duration lead =
        host_->HasRanks(incident.job_id()) ? kLongestLeadForCall : kGroupWaitForOneProcess;
    slot.holds_up_call = due - now <= lead && !queue->IsFailing();
    return;
  }
  Message message = MakeMessage(pending, incident, receiver.name);
  // A helper may end with its job, so then there is no later digest to wait for.
  const bool is_last_chance = !live && host_->leaves_from_job();
  if (is_last_chance) message.longest_wait = Duration();
  ReceiverQueue::Forecast forecast{};
  if (slot.queue) {
    forecast = slot.queue->Replace(incident.id(), std::move(message));
    if (!is_last_chance) return;
  } else {
    slot.queue = queue;
    slot.tried = false;
    const auto on_tried = [this, &incident, name = receiver.name, later = host_->Scheduler()](
                              const Message& sent, const Outcome& outcome, bool settled) {
      later({}, [=, this, &incident] { OnTried(incident, name, sent, outcome, settled); });
    };
    forecast = slot.queue->Submit(incident.id(), std::move(message), on_tried);
  }
  slot.holds_up_call = is_alarm && forecast.wait <= kLongestLeadForCall && !forecast.failing;
  slot.awaited_until = exit_wait_.in_all ? now + *exit_wait_.in_all : Instant::max();
  if (pending.event == Event::kRepeated || forecast.wait > exit_wait_.to_start ||
      (forecast.failing && exit_wait_.in_all)) {
    slot.awaited_until = {};
  }
}

void Outbox::Cancel(Incident& incident, const std::string& receiver, Entry& entry,
                    bool keep_pending) {
  const auto slot = entry.slots.find(receiver);
  if (slot != entry.slots.end()) {
    // A message that cannot be withdrawn is about to be reported.
    if (slot->second.queue && !slot->second.queue->Withdraw(incident.id())) return;
    entry.slots.erase(slot);
  }
  SetPending(incident, receiver, keep_pending);
}

void Outbox::SetPending(Incident& incident, const std::string& receiver, bool pending) {
  if (DeliveryOf(incident, receiver).pending() == pending) return;
  Incident::Delivery& delivery = MutableDeliveryOf(ledger_->index().Edit(incident), receiver);
  delivery.set_pending(pending);
  if (pending) delivery.set_embedded(host_->leaves_from_job());
}

void Outbox::OnTried(Incident& incident, const std::string& receiver, const Message& sent,
                     const Outcome& outcome, bool settled) {
  Include(incident);
  auto& slots = active_[&incident].slots;
  if (absl::IsAborted(outcome.status)) {
    slots.erase(receiver);
    return;
  }
  Incident::Delivery& delivery = MutableDeliveryOf(incident, receiver);
  const bool news = delivery.error() != MessageOf(outcome.status);
  const bool reached_some = !outcome.put_off.empty();
  // Journalling each of Alertmanager's renewals would only make the journal grow.
  const bool routine =
      sent.event == Event::kRepeated && UnixSeconds() - delivery.told_unix_seconds() < 300;
  if (news || reached_some || (settled && !routine)) ledger_->index().Edit(incident);
  delivery.set_error(MessageOf(outcome.status));
  if ((settled || reached_some) && sent.recipients.empty()) NoteTold(delivery, sent, UnixSeconds());
  if (settled || reached_some) delivery.clear_unfinished();
  if (reached_some && !settled) {
    Incident::UnfinishedMail& unfinished = *delivery.mutable_unfinished();
    unfinished.set_id(sent.id);
    unfinished.set_event(WordOf(sent.event));
    unfinished.mutable_recipients()->Add(outcome.put_off.begin(), outcome.put_off.end());
  }
  if (const auto slot = slots.find(receiver); slot != slots.end()) {
    if (!std::exchange(slot->second.tried, true)) ++first_tries_;
    if (settled) slots.erase(slot);
  }
  if (settled) delivery.set_pending(false);
  if (outcome.status.ok() || (!news && !settled)) return;
  host_->Warn(
      incident.job_id(), "receiver " + receiver + " " + incident.id(),
      absl::StrFormat("incident %s did not reach %s: %s%s", incident.id(), NameOfReceiver(receiver),
                      outcome.status.message(), settled ? "" : "; will retry"));
}

void Outbox::RetrySoon(uint64_t job_id) {
  for (auto& [incident, entry] : active_) {
    if (incident->job_id() != job_id) continue;
    std::erase_if(entry.slots, [&id = incident->id()](const auto& slot) {
      return slot.second.tried && slot.second.queue->Withdraw(id);
    });
    Include(*incident);
  }
}

void Outbox::ForgetRefusals(Incident& incident) {
  for (Incident::Delivery& delivery : *incident.mutable_deliveries()) {
    if (delivery.error().empty() || delivery.pending()) continue;
    ledger_->index().Edit(incident);
    delivery.clear_severity();
    delivery.clear_error();
  }
}

bool Outbox::HoldsUpCall(uint64_t job_id) const {
  const auto awaited = awaited_.find(job_id);
  if (awaited == awaited_.end()) return false;
  return std::ranges::any_of(awaited->second, [&](Incident* incident) {
    return std::ranges::any_of(active_.at(incident).slots, [](const auto& slot) {
      return slot.second.holds_up_call && !slot.second.tried;
    });
  });
}

std::string Outbox::WaitingMessage(uint64_t job_id) const {
  const std::shared_ptr<const Policy> policy = host_->PolicyOf(job_id);
  if (!policy) return "";
  for (const Incident* incident : ledger_->index().All(IncidentIndex::List::OfJob(job_id))) {
    for (const Receiver& receiver : policy->config.receivers) {
      const Incident::Delivery& delivery = DeliveryOf(*incident, receiver.name);
      if (!delivery.pending() || IsStale(*incident)) continue;
      const std::string start =
          absl::StrCat("incident ", incident->id(), " waits for ", NameOfReceiver(receiver.name));
      if (!receiver.awaits_settings)
        return delivery.error().empty() ? start : start + " (" + delivery.error() + ")";
      return absl::StrCat(start, ", since the job's settings for it are missing and ",
                          receiver.unusable,
                          ". Give that the job's value, and run `summaryd sync --use-environment`");
    }
  }
  return "";
}

bool Outbox::IsIdle() const {
  return std::ranges::all_of(active_, [](const auto& entry) {
    return std::ranges::all_of(entry.second.slots,
                               [](const auto& slot) { return slot.second.tried; });
  });
}

bool IsStale(const Incident& incident) {
  constexpr double kWeekSeconds = 7 * 24 * 3600;
  return UnixSeconds() >
         std::max(incident.updated_unix_seconds(), incident.resolved_unix_seconds()) + kWeekSeconds;
}

}  // namespace summaryd
