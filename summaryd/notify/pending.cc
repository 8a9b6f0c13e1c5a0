#include "summaryd/notify/pending.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "summaryd/notify/payloads.h"

namespace summaryd {

using Event = Message::Event;
using v1::Incident;

namespace {

constexpr double kFirstFollowUpSeconds = 30;
// A little under the 30 s that are promised, to leave time for the send.
constexpr Duration kLongestCriticalWait = std::chrono::seconds(28);

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

bool StartsAPage(Event event) { return event == Event::kEscalated || event == Event::kUpdated; }

bool IsFor(const Receiver& receiver, const Incident& incident) {
  const bool is_named = std::ranges::count(incident.notify(), receiver.name) > 0;
  const bool by_default = receiver.is_default && !incident.routed_only();
  if (incident.reason() != Incident::REASON_FINISHED)
    return (is_named || by_default) && incident.severity() >= receiver.min_severity;
  // Good news must not wake anybody.
  const bool pages = receiver.type == Receiver::Type::kPagerDuty ||
                     receiver.type == Receiver::Type::kAlertmanager ||
                     receiver.min_severity == Incident::SEVERITY_CRITICAL;
  return is_named || (by_default && !pages);
}

// The seconds from a receiver's last message to its next reminder. Zero: there is none.
double ReminderGap(const Receiver& receiver, const Incident& incident,
                   const Incident::Delivery& told) {
  if (receiver.type == Receiver::Type::kAlertmanager) return Seconds(kAlertmanagerRenewal);
  if (!incident.flapping() || receiver.repeat == Duration()) return Seconds(receiver.repeat);
  if (incident.superseded()) return 0;
  // Waiting for as long as the receiver has known of the incident doubles the gap each time.
  return std::max(Seconds(receiver.repeat), told.told_unix_seconds() - told.paged_unix_seconds());
}

}  // namespace

Event EventNamed(const std::string& word) {
  for (const Event event :
       {Event::kEscalated, Event::kRepeated, Event::kResolved, Event::kUpdated}) {
    if (WordOf(event) == word) return event;
  }
  return Event::kOpened;
}

const Incident::Delivery& DeliveryOf(const Incident& incident, const std::string& receiver) {
  const auto found =
      std::ranges::find(incident.deliveries(), receiver, &Incident::Delivery::receiver);
  return found == incident.deliveries().end() ? Incident::Delivery::default_instance() : *found;
}

Incident::Delivery& MutableDeliveryOf(Incident& incident, const std::string& receiver) {
  auto& deliveries = *incident.mutable_deliveries();
  const auto found = std::ranges::find(deliveries, receiver, &Incident::Delivery::receiver);
  Incident::Delivery& delivery = found == deliveries.end() ? *deliveries.Add() : *found;
  delivery.set_receiver(receiver);
  return delivery;
}

std::optional<double> FollowUpDue(const Incident::Delivery& told, const Incident& incident,
                                  bool live) {
  if (told.name_count() >= incident.name_count()) return std::nullopt;
  if (!live || incident.state() != Incident::STATE_FIRING) return 0;
  const bool has_loss = incident.loss_name_count() > told.name_count();
  const int doublings = has_loss ? 0 : static_cast<int>(std::min(told.follow_ups(), 16U));
  return told.paged_unix_seconds() + std::ldexp(kFirstFollowUpSeconds, doublings);
}

std::optional<PendingNotification> PendingFor(const Receiver& receiver, const Incident& incident,
                                              bool live, double now_unix_seconds) {
  const Incident::Delivery& told = DeliveryOf(incident, receiver.name);
  if (told.severity() == Incident::SEVERITY_UNSPECIFIED) {
    if (incident.historic() || !IsFor(receiver, incident)) return std::nullopt;
    return PendingNotification{.event = Event::kOpened};
  }
  if (told.severity() < incident.severity() || told.alarms() < incident.alarms())
    return PendingNotification{.event = Event::kEscalated};
  const bool resolved = incident.state() == Incident::STATE_RESOLVED;
  if (told.resolved() && !resolved) return PendingNotification{.event = Event::kOpened};
  const bool alertmanager = receiver.type == Receiver::Type::kAlertmanager;
  std::vector<PendingNotification> all;
  if (const std::optional<double> due = FollowUpDue(told, incident, live))
    all.push_back({.event = Event::kUpdated, .due_unix_seconds = *due});
  // An alert that ends within Alertmanager's own group_wait notifies nobody, and Alertmanager
  // ignores an end that lies in the future. So the resolve itself waits out the hold.
  if (resolved && !told.resolved()) {
    all.push_back({.event = Event::kResolved,
                   .due_unix_seconds =
                       alertmanager ? told.paged_unix_seconds() + Seconds(receiver.hold) : 0});
  }
  const double gap = ReminderGap(receiver, incident, told);
  if (incident.state() == Incident::STATE_FIRING && live && gap > 0)
    all.push_back({.event = Event::kRepeated, .due_unix_seconds = told.told_unix_seconds() + gap});
  if (told.has_unfinished())
    all.push_back({.event = EventNamed(told.unfinished().event()), .is_unfinished_mail = true});
  if (all.empty()) return std::nullopt;
  return std::ranges::min(all, {}, [&](const PendingNotification& pending) {
    return std::max(pending.due_unix_seconds, now_unix_seconds);
  });
}

std::optional<Event> DespiteSilence(const Receiver& receiver, const Incident& incident,
                                    double now_unix_seconds) {
  const Incident::Delivery& told = DeliveryOf(incident, receiver.name);
  if (told.severity() == Incident::SEVERITY_UNSPECIFIED || told.resolved()) return std::nullopt;
  if (incident.state() == Incident::STATE_RESOLVED) return Event::kResolved;
  const bool renew = receiver.type == Receiver::Type::kAlertmanager &&
                     incident.state() == Incident::STATE_FIRING &&
                     std::chrono::duration<double>(now_unix_seconds - told.told_unix_seconds()) >=
                         kAlertmanagerRenewal;
  return renew ? std::optional(Event::kRepeated) : std::nullopt;
}

Message MakeMessage(const PendingNotification& pending, const Incident& incident,
                    const std::string& receiver) {
  const Incident::Delivery& told = DeliveryOf(incident, receiver);
  const Event event = pending.event;
  Message message;
  message.event = event;
  message.incident = incident;
  message.incident.clear_members();
  if (event != Event::kResolved && incident.reason() != Incident::REASON_FINISHED)
    message.incident.set_state(Incident::STATE_FIRING);
  if (pending.is_unfinished_mail) {
    message.id = told.unfinished().id();
    message.recipients.assign(told.unfinished().recipients().begin(),
                              told.unfinished().recipients().end());
    return message;
  }
  message.id = StableHash(absl::StrCat(incident.id(), " ", receiver, " ", WordOf(event), " ",
                                       incident.severity(), " ", incident.alarms(), " ",
                                       incident.name_count(), " ",
                                       incident.state() == Incident::STATE_RESOLVED ? 1 : 0, " ",
                                       std::llround(told.told_unix_seconds() * 1000)));
  if (event == Event::kUpdated && incident.loss_name_count() > told.name_count()) {
    message.longest_wait = Duration();  // The follow-up has had its wait.
  } else if ((event == Event::kOpened || event == Event::kEscalated) &&
             incident.severity() == Incident::SEVERITY_CRITICAL) {
    message.longest_wait = kLongestCriticalWait;
  }
  return message;
}

void NoteTold(Incident::Delivery& delivery, const Message& sent, double now_unix_seconds) {
  delivery.set_told_unix_seconds(now_unix_seconds);
  delivery.set_resolved(sent.event == Event::kResolved);
  // A reminder may be Alertmanager's renewal during a silence, which tells nobody anything.
  if (sent.event == Event::kRepeated) return;
  delivery.set_severity(sent.incident.severity());
  delivery.set_alarms(sent.incident.alarms());
  delivery.set_name_count(sent.incident.name_count());
  if (sent.event != Event::kResolved) delivery.set_paged_unix_seconds(now_unix_seconds);
  if (StartsAPage(sent.event)) delivery.set_pages(delivery.pages() + 1);
  if (sent.event == Event::kUpdated) delivery.set_follow_ups(delivery.follow_ups() + 1);
}

uint32_t PageOf(const Message& message, const std::string& receiver) {
  return DeliveryOf(message.incident, receiver).pages() + (StartsAPage(message.event) ? 1 : 0);
}

}  // namespace summaryd
