// What a receiver has yet to hear of an incident. Reads no clock.
#pragma once

#include <optional>
#include <string>

#include "summaryd/notify/message.h"

namespace summaryd {

// A default one if the receiver has been told nothing.
const v1::Incident::Delivery& DeliveryOf(const v1::Incident& incident, const std::string& receiver);
v1::Incident::Delivery& MutableDeliveryOf(v1::Incident& incident, const std::string& receiver);

struct Owed {
  Message::Event event;
  double due_unix_seconds = 0;  // For a reminder.
};

// Reminders are owed only while the incident's job is `live`.
std::optional<Owed> OwedTo(const Receiver& receiver, const v1::Incident& incident, bool live);

// A receiver that was told before a silence still hears of the incident's end, and Alertmanager
// would take a missing renewal for that.
std::optional<Message::Event> DespiteSilence(const Receiver& receiver, const v1::Incident& incident,
                                             double now_unix_seconds);

// A receiver hears that an incident fires before it hears anything else, however brief it was.
Message MakeMessage(Message::Event event, const v1::Incident& incident);

}  // namespace summaryd
