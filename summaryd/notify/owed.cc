#include "summaryd/notify/owed.h"

#include <algorithm>

#include "summaryd/notify/payloads.h"

namespace summaryd {

using Event = Message::Event;
using v1::Incident;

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

std::optional<Owed> OwedTo(const Receiver& receiver, const Incident& incident, bool live) {
  const Incident::Delivery& told = DeliveryOf(incident, receiver.name);
  if (told.severity() == Incident::SEVERITY_UNSPECIFIED) {
    const bool routed = (receiver.is_default && !incident.routed_only()) ||
                        std::ranges::count(incident.notify(), receiver.name) > 0;
    if (!routed || incident.historic() || incident.severity() < receiver.min_severity)
      return std::nullopt;
    return Owed{.event = Event::kOpened};
  }
  if (told.severity() < incident.severity() || told.alarms() < incident.alarms())
    return Owed{.event = Event::kEscalated};
  const bool resolved = incident.state() == Incident::STATE_RESOLVED;
  if (resolved != told.resolved())
    return Owed{.event = resolved ? Event::kResolved : Event::kOpened};
  const Duration period =
      receiver.type == Receiver::Type::kAlertmanager ? kAlertmanagerRenewal : receiver.repeat;
  if (incident.state() != Incident::STATE_FIRING || !live || period == Duration())
    return std::nullopt;
  return Owed{
      .event = Event::kRepeated,
      .due_unix_seconds = told.told_unix_seconds() + std::chrono::duration<double>(period).count()};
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

Message MakeMessage(Event event, const Incident& incident) {
  Message message = {.event = event, .incident = incident};
  message.incident.clear_members();
  if (event != Event::kResolved) message.incident.set_state(Incident::STATE_FIRING);
  return message;
}

}  // namespace summaryd
