#include "summaryd/notify/payloads.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "runtime/base/checksum.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/render.h"
#include "summaryd/config/body_template.h"
#include "summaryd/config/words.h"
#include "summaryd/notify/pending.h"

namespace summaryd {
namespace {

using Event = Message::Event;
using Lines = std::vector<std::string>;
using v1::Incident;

// `receiver` is for a follow-up, which starts with the names that the receiver has not heard.
std::string TitleOf(const Message& message, const std::string& receiver,
                    Quoting quoting = Quoting::kPlain) {
  if (message.event == Event::kUpdated) {
    const uint64_t told = DeliveryOf(message.incident, receiver).name_count();
    const std::string names = NameLines(message.incident, told, 500, 1, quoting).front();
    return absl::StrCat("Spread", names.empty() ? "" : " to ", names, ": ",
                        Title(message.incident, quoting));
  }
  const char* prefix = message.event == Event::kRepeated ? "Still firing: " : "";
  return (message.event == Event::kEscalated ? "Escalated: " : prefix) +
         Title(message.incident, quoting);
}

// Lists the most severe incidents first, so that they remain if the text is cut.
Lines Digest(std::span<const Message> messages, const std::string& receiver, Quoting quoting) {
  const auto rank = [](const Message* message) {
    return message->event == Event::kResolved ? 0 : static_cast<int>(message->incident.severity());
  };
  std::multimap<int, const Message*, std::greater<>> sorted;
  std::set<std::string> runs;
  for (const Message& message : messages) {
    sorted.emplace(rank(&message), &message);
    runs.insert(message.incident.run());
  }
  Lines counts;
  for (int level = Incident::SEVERITY_CRITICAL; level >= 0; --level) {
    if (const auto count = sorted.count(level); count > 0) {
      counts.push_back(
          absl::StrCat(count, " ", level == 0 ? "resolved" : WordOf(static_cast<Severity>(level))));
    }
  }
  Lines lines = {absl::StrFormat("%s in %s: %s", Plural(messages.size(), "incident"),
                                 Plural(runs.size(), "run"), absl::StrJoin(counts, ", "))};
  for (const auto& [level, message] : sorted) {
    const Incident& incident = message->incident;
    const bool has_more =
        incident.name_count() > 1 && level > 0 && message->event != Event::kUpdated;
    lines.push_back(absl::StrCat(
        "- ", TitleOf(*message, receiver, quoting),
        has_more ? "; tensors: " + NameLines(incident, 0, 100, 1, quoting).front() : "",
        incident.has_first() && incident.has_exit()
            ? "; then " + Describe(incident.exit(), "", quoting)
            : "",
        JobSuffix(incident, quoting), " [", Printable(incident.id()), "]"));
  }
  lines.push_back(MoreLine(sorted.begin()->second->incident, quoting));
  return lines;
}

Lines LinesOf(std::span<const Message> messages, const std::string& receiver, Quoting quoting) {
  if (messages.size() > 1) return Digest(messages, receiver, quoting);
  Lines lines = Details(messages[0].incident, quoting);
  lines.insert(lines.begin(), TitleOf(messages[0], receiver, quoting));
  return lines;
}

// Cuts a line that is too long, leaving no entity or code span open.
std::string CutLine(const std::string& line, size_t max_bytes) {
  if (line.size() <= max_bytes) return line;
  std::string cut = RepairUtf8(line, max_bytes);
  cut.resize(std::min(cut.size(), cut.find('&', cut.size() - std::min<size_t>(cut.size(), 4))));
  return cut + (std::ranges::count(cut, '`') % 2 == 0 ? "..." : "...`");
}

// Keeps the first line and the last, which has the `explain` command. Services count
// characters, and bytes are never fewer.
std::string Fit(const Lines& lines, size_t max_bytes, bool digest) {
  constexpr size_t kRoomForTheCount = 60;
  const size_t room = max_bytes - std::min(max_bytes, lines.back().size() + kRoomForTheCount);
  std::string text = CutLine(lines[0], room);
  size_t left_out = 0;
  for (const std::string& line : std::span(lines).subspan(1, lines.size() - 2)) {
    if (text.size() + line.size() <= room && (!digest || left_out == 0)) {
      absl::StrAppend(&text, "\n", line);
    } else {
      ++left_out;
    }
  }
  if (digest && left_out > 0) {
    absl::StrAppend(&text, "\nand ", left_out, " more; see summaryd alerts");
  }
  return text + "\n" + lines.back();
}

std::string Body(const Incident& incident) { return absl::StrJoin(Details(incident), "\n"); }

std::string PagerDutyKey(const Incident& incident, uint32_t page) {
  return absl::StrCat("summaryd-", Printable(incident.id()),
                      page == 0 ? "" : absl::StrCat("-", page));
}

// RFC 2047, where the text is more than a short line of ASCII.
std::string MailHeaderText(std::string_view text) {
  if (text.size() < 900 && std::ranges::all_of(text, absl::ascii_isprint) &&
      text.find("=?") == std::string_view::npos) {
    return std::string(text);
  }
  Lines words;
  while (!text.empty()) {
    const std::string part = RepairUtf8(text, 39);
    words.push_back("=?utf-8?B?" + absl::Base64Escape(part) + "?=");
    text.remove_prefix(std::min(part.size(), text.size()));
  }
  return absl::StrJoin(words, "\r\n ");
}

}  // namespace

std::string WordOf(Event event) {
  return std::array{"opened", "escalated", "repeated", "resolved",
                    "updated"}[static_cast<size_t>(event)];
}

std::string WebhookPayload(const Receiver& receiver, const Message& message) {
  const Incident& incident = message.incident;
  if (receiver.body.empty()) return Dump(ToJson(incident));
  constexpr size_t kMaxBytes = 3000;  // Telegram and ntfy take 4,096.
  Lines lines = LinesOf({&message, 1}, receiver.name, Quoting::kPlain);
  lines[0] = RepairUtf8(lines[0], kMaxBytes / 2);
  return FillBody(receiver.body, {.text = Fit(lines, kMaxBytes, /*digest=*/false),
                                  .title = lines[0],
                                  .message = RepairUtf8(MessageText(incident), kMaxBytes),
                                  .event = WordOf(message.event),
                                  .id = incident.id(),
                                  .run = incident.run(),
                                  .rule = RuleOf(incident),
                                  .reason = WordOf(incident.reason()),
                                  .severity = WordOf(incident.severity()),
                                  .state = WordOf(incident.state()),
                                  .host = HostOf(incident),
                                  .link = incident.link(),
                                  .job = incident.scheduler_job(),
                                  .step = incident.step()});
}

std::string SlackPayload(const Receiver& receiver, std::span<const Message> messages) {
  constexpr size_t kMaxBytes = 3000;
  Lines lines = LinesOf(messages, receiver.name, Quoting::kPlain);
  for (std::string& line : lines) {
    // Escaping makes the text longer, so cut it short enough that the escaped text fits.
    std::string escaped;
    for (size_t kept = line.size(); kept == line.size() || escaped.size() > kMaxBytes - 100;
         kept = kept * 3 / 4) {
      escaped = absl::StrReplaceAll(RepairUtf8(line, kept),
                                    {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
    }
    line = escaped;
  }
  return Dump({{"text", Fit(lines, kMaxBytes, messages.size() > 1)},
               {"mrkdwn", false},
               {"unfurl_links", false},
               {"unfurl_media", false}});
}

std::string DiscordPayload(const Receiver& receiver, std::span<const Message> messages) {
  constexpr int kSuppressEmbeds = 4;
  return Dump({{"content", Fit(LinesOf(messages, receiver.name, Quoting::kMarkdown), 2000,
                               messages.size() > 1)},
               {"allowed_mentions", {{"parse", Json::array()}}},
               {"flags", kSuppressEmbeds}});
}

std::string PagerDutyResolve(const Receiver& receiver, const Incident& incident, uint32_t page) {
  return Dump({{"routing_key", receiver.secret},
               {"event_action", "resolve"},
               {"dedup_key", PagerDutyKey(incident, page)}});
}

std::string PagerDutyPayload(const Receiver& receiver, const Message& message) {
  const Incident& incident = message.incident;
  const uint32_t page = PageOf(message, receiver.name);
  if (message.event == Event::kResolved) return PagerDutyResolve(receiver, incident, page);
  Json event = {{"routing_key", receiver.secret},
                {"event_action", "trigger"},
                {"dedup_key", PagerDutyKey(incident, page)}};
  Json details = ToJson(incident);
  details["text"] = Body(incident);
  event["payload"] = {
      {"summary", RepairUtf8(message.event == Event::kUpdated ? TitleOf(message, receiver.name)
                                                              : Title(incident),
                             1024)},
      {"source", HostOf(incident).empty() ? "summaryd" : Printable(HostOf(incident))},
      {"severity", WordOf(incident.severity())},
      {"timestamp", Timestamp(incident.opened_unix_seconds())},
      {"component", Printable(incident.run())},
      {"class", WordOf(incident.reason())},
      {"custom_details", std::move(details)}};
  event["client"] = "summaryd";
  if (!incident.link().empty()) {
    event["links"] = Json::array({{{"href", incident.link()}, {"text", "TensorBoard"}}});
  }
  return Dump(event);
}

std::string AlertmanagerPayload(const Receiver& receiver, std::span<const Message> messages,
                                double now_unix_seconds) {
  using Seconds = std::chrono::duration<double>;
  Json alerts = Json::array();
  for (const Message& message : messages) {
    const Incident& incident = message.incident;
    // The trainer's clock may be ahead of Alertmanager's.
    const double start = std::min(incident.opened_unix_seconds(), now_unix_seconds);
    // Alertmanager keeps the latest end that it was given, unless a resolve lies in the past. A new
    // alert gets a short life, so that it ends with its hold even if no daemon is left to end it.
    const bool is_new = message.event != Event::kRepeated && message.event != Event::kResolved;
    const double paged = DeliveryOf(incident, receiver.name).paged_unix_seconds();
    const double held_from = is_new || incident.deliveries().empty() ? now_unix_seconds : paged;
    const int renewals = is_new ? 2 : 4;
    const double end =
        std::max(held_from + Seconds(receiver.hold).count(),
                 now_unix_seconds + (message.event == Event::kResolved
                                         ? 0
                                         : Seconds(renewals * kAlertmanagerRenewal).count()));
    Json alert = {{"labels",
                   {{"alertname", "SummarydIncident"},
                    {"incident", incident.id()},
                    {"run", Printable(incident.run(), 1100)},
                    {"rule", RuleOf(incident)},
                    {"reason", WordOf(incident.reason())},
                    {"severity", WordOf(incident.severity())}}},
                  {"annotations",
                   {{"summary", Title(incident)},
                    {"description", Body(incident)},
                    {"step", absl::StrCat(incident.step())}}},
                  {"startsAt", Timestamp(start)},
                  {"endsAt", Timestamp(end)}};
    if (!incident.scheduler_job().empty()) alert["annotations"]["job"] = incident.scheduler_job();
    if (!incident.link().empty()) alert["generatorURL"] = incident.link();
    if (const uint32_t page = PageOf(message, receiver.name); page > 0)
      alert["labels"]["update"] = absl::StrCat(page);
    alerts.push_back(std::move(alert));
  }
  return Dump(alerts);
}

std::string MailPayload(const Receiver& receiver, std::span<const Message> messages,
                        double now_unix_seconds) {
  const Lines lines = LinesOf(messages, receiver.name, Quoting::kPlain);
  // Mail programs show one copy of a Message-ID, so a retry must not get a new one.
  uint64_t id = 0;
  for (const Message& message : messages) id += message.id;
  const auto now = absl::FromUnixSeconds(static_cast<int64_t>(now_unix_seconds));
  std::string mail = absl::StrCat(
      "From: summaryd <", receiver.from, ">\r\nTo: ", absl::StrJoin(receiver.to, ",\r\n "),
      "\r\nSubject: ", MailHeaderText("[summaryd] " + Printable(lines[0], 250)),
      "\r\nDate: ", absl::FormatTime("%a, %d %b %Y %H:%M:%S +0000", now, absl::UTCTimeZone()),
      "\r\nMessage-ID: <", Hex(id), receiver.from.substr(receiver.from.find('@')),
      ">\r\nAuto-Submitted: auto-generated\r\nMIME-Version: 1.0\r\n"
      "Content-Type: text/plain; charset=utf-8\r\nContent-Transfer-Encoding: base64\r\n\r\n");
  const std::string text = Fit(lines, 200'000, messages.size() > 1) + "\n";
  const std::string body = absl::Base64Escape(absl::StrReplaceAll(text, {{"\n", "\r\n"}}));
  for (size_t at = 0; at < body.size(); at += 76)
    absl::StrAppend(&mail, body.substr(at, 76), "\r\n");
  return mail;
}

}  // namespace summaryd
