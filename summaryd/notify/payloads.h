// What each kind of receiver is sent, within its limits. Nothing here does I/O. Several messages
// make a digest.
#pragma once

#include <span>
#include <string>

#include "summaryd/notify/message.h"

namespace summaryd {

std::string WordOf(Message::Event event);

std::string WebhookPayload(const Receiver& receiver, const Message& message);
std::string SlackPayload(const Receiver& receiver, std::span<const Message> messages);
std::string DiscordPayload(const Receiver& receiver, std::span<const Message> messages);
std::string PagerDutyPayload(const Receiver& receiver, const Message& message);
// Resolves the incident's alert with that number; see PageOf().
std::string PagerDutyResolve(const Receiver& receiver, const v1::Incident& incident, uint32_t page);
std::string AlertmanagerPayload(const Receiver& receiver, std::span<const Message> messages,
                                double now_unix_seconds);
// With its headers.
std::string MailPayload(const Receiver& receiver, std::span<const Message> messages,
                        double now_unix_seconds);

// Alertmanager forgets an alert that is not renewed this often.
inline constexpr Duration kAlertmanagerRenewal = std::chrono::seconds(60);

}  // namespace summaryd
