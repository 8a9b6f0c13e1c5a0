// What a receiver has yet to hear of an incident. Reads no clock.
#pragma once

#include <optional>
#include <string>

#include "summaryd/notify/message.h"

namespace summaryd {

// The reverse of WordOf().
Message::Event EventNamed(const std::string& word);

// A default one if the receiver has been told nothing.
const v1::Incident::Delivery& DeliveryOf(const v1::Incident& incident, const std::string& receiver);
v1::Incident::Delivery& MutableDeliveryOf(v1::Incident& incident, const std::string& receiver);

struct PendingNotification {
  Message::Event event;
  double due_unix_seconds = 0;
  bool is_unfinished_mail = false;
};

// The receiver's next message: the most important one that is due at `now_unix_seconds`, or else
// the first to fall due. Reminders are pending only while the incident's job is `live`.
std::optional<PendingNotification> PendingFor(const Receiver& receiver,
                                              const v1::Incident& incident, bool live,
                                              double now_unix_seconds);

// When a follow-up is due for whoever has been `told` that much. The gap doubles from 30 s, but a
// loss never waits longer than that. Nothing waits once the job is over or the incident resolved.
std::optional<double> FollowUpDue(const v1::Incident::Delivery& told, const v1::Incident& incident,
                                  bool live);

// Returns the event that is sent in spite of a silence. A receiver that was told before the silence
// still gets the resolve. Alertmanager still gets renewals, or it would take the alert for
// resolved.
std::optional<Message::Event> DespiteSilence(const Receiver& receiver, const v1::Incident& incident,
                                             double now_unix_seconds);

// A receiver hears that an incident fires before it hears anything else, however brief it was.
Message MakeMessage(const PendingNotification& pending, const v1::Incident& incident,
                    const std::string& receiver);

// Notes that the receiver has heard `sent`.
void NoteTold(v1::Incident::Delivery& delivery, const Message& sent, double now_unix_seconds);

// PagerDuty and Alertmanager notify only of an alert that is new to them, so an escalation or a
// follow-up is sent as another alert. Returns the number of the one that `message` is about, from
// 0.
uint32_t PageOf(const Message& message, const std::string& receiver);

}  // namespace summaryd
