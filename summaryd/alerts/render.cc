#include "summaryd/alerts/render.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "runtime/base/text.h"
#include "runtime/shipper/counts.h"

namespace summaryd {
namespace {

using Json = nlohmann::ordered_json;
using v1::Incident;

// How a name from a user is set off from the text around it.
using Quote = std::string (*)(std::string_view);

// Nothing is markup inside a code span, except the backtick that would end it.
std::string AsCode(std::string_view text) {
  std::string code = Printable(text, 1100);
  std::ranges::replace(code, '`', '\'');
  return "`" + code + "`";
}

std::string AsIs(std::string_view text) {
  std::string line(text);
  std::ranges::replace(line, '\n', ' ');
  return Printable(line, 600);
}

// "SEVERITY_CRITICAL" gives "critical".
std::string Word(const std::string& enumerator) {
  return enumerator.empty() ? "unknown"
                            : absl::AsciiStrToLower(enumerator.substr(enumerator.find('_') + 1));
}

std::string SeverityOf(const Incident& incident) {
  return Word(Incident::Severity_Name(incident.severity()));
}
std::string StateOf(const Incident& incident) {
  return Word(Incident::State_Name(incident.state()));
}

std::string OpenedAt(const Incident& incident) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ",
                          absl::UnixEpoch() + absl::Seconds(incident.opened_unix_seconds()),
                          absl::UTCTimeZone());
}

std::string OnRank(uint32_t rank) { return rank == 0 ? "" : absl::StrCat(" on rank ", rank); }

std::string Describe(const Incident::Tensor& tensor, Quote quote) {
  return absl::StrFormat("%s is not finite at step %d%s (%s)", quote(tensor.name()), tensor.step(),
                         OnRank(tensor.rank()), Describe(FromProto(tensor.counts())));
}

std::string Describe(const v1::Exit& exit, const std::string& when, Quote plain) {
  if (exit.kind() != v1::Exit::KIND_FAILED)
    return "the job died" + when + ", of a fatal signal or _exit()";
  const std::string what =
      exit.message().empty() ? exit.type() : exit.type() + ": " + exit.message();
  return absl::StrCat("the job failed", when, what.empty() ? "" : " with " + plain(what),
                      exit.source().empty() ? "" : " at " + plain(exit.source()));
}

std::string Headline(const Incident& incident, Quote quote, Quote plain) {
  if (incident.has_first()) return Describe(incident.first(), quote);
  const std::string when = absl::StrCat(" after step ", incident.step(), OnRank(incident.rank()));
  if (incident.has_exit()) return Describe(incident.exit(), when, plain);
  return "host " + quote(incident.host()) + " fell silent" + when;
}

Json ToObject(const Incident::Tensor& tensor) {
  return {{"name", tensor.name()},
          {"phase", "summary"},
          {"step", tensor.step()},
          {"rank", tensor.rank()},
          {"nan", tensor.counts().nan()},
          {"pos_inf", tensor.counts().pos_inf()},
          {"neg_inf", tensor.counts().neg_inf()},
          {"size", tensor.counts().size()}};
}

Json ToObject(const v1::Exit& exit) {
  Json object = {{"reason", exit.kind() == v1::Exit::KIND_FAILED ? "failed" : "died"}};
  if (!exit.type().empty()) object["type"] = exit.type();
  if (!exit.message().empty()) object["message"] = exit.message();
  if (!exit.source().empty()) object["source"] = exit.source();
  return object;
}

Json ToObject(const Incident& incident) {
  Json followed = Json::array();
  for (const Incident::Tensor& tensor : incident.followed()) followed.push_back(ToObject(tensor));
  return {{"id", incident.id()},
          {"run", incident.run()},
          {"rule", "default"},
          {"reason", Word(Incident::Reason_Name(incident.reason()))},
          {"severity", SeverityOf(incident)},
          {"state", StateOf(incident)},
          {"step", incident.step()},
          {"first", incident.has_first() ? ToObject(incident.first()) : Json()},
          {"followed", std::move(followed)},
          {"followed_count", incident.followed_count()},
          {"exit", incident.has_exit() ? ToObject(incident.exit()) : Json()},
          {"host", incident.host()},
          {"opened_at", OpenedAt(incident)},
          {"message", Headline(incident, Quoted, AsIs)}};
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string AlertLine(const Incident& incident) {
  const std::string headline = Headline(incident, Quoted, AsIs);
  if (incident.state() == Incident::STATE_RESOLVED) {
    return absl::StrFormat(
        "resolved in run %s: healthy again after %s [incident %s]", Quoted(incident.run()),
        incident.has_first()
            ? absl::StrCat(Quoted(incident.first().name()), " went bad at step ", incident.step())
            : headline,
        Printable(incident.id()));
  }
  return absl::StrFormat("ALERT (%s) in run %s: %s [incident %s]", SeverityOf(incident),
                         Quoted(incident.run()), headline, Printable(incident.id()));
}

std::string AlertMarkdown(const Incident& incident) {
  const bool resolved = incident.state() == Incident::STATE_RESOLVED;
  return absl::StrFormat(
      "**%s** in run %s: %s\n\nIncident %s. `summaryd alerts` lists what followed.",
      resolved ? "Resolved" : "ALERT (" + SeverityOf(incident) + ")", AsCode(incident.run()),
      Headline(incident, AsCode, AsCode), AsCode(incident.id()));
}

std::string Report(const Incident& incident) {
  constexpr int kShown = 5;
  std::string report = absl::StrFormat("%s  %s  %s  %s  run %s\n  %s\n", Printable(incident.id()),
                                       OpenedAt(incident), SeverityOf(incident), StateOf(incident),
                                       Quoted(incident.run()), Headline(incident, Quoted, AsIs));
  const int shown = std::min(kShown, incident.followed_size());
  for (int i = 0; i < shown; ++i) {
    absl::StrAppend(&report, "    then ", Describe(incident.followed(i), Quoted), "\n");
  }
  if (incident.followed_count() > static_cast<uint64_t>(shown)) {
    absl::StrAppend(&report, "    then ", Plural(incident.followed_count() - shown, "more tensor"),
                    "\n");
  }
  if (incident.has_first() && incident.has_exit()) {
    absl::StrAppend(&report, "    then ", Describe(incident.exit(), "", AsIs), "\n");
  }
  return report;
}

std::string ToJson(const Incident& incident) { return Dump(ToObject(incident), -1); }

std::string ToJson(const std::vector<Incident>& incidents) {
  Json array = Json::array();
  for (const Incident& incident : incidents) array.push_back(ToObject(incident));
  return Dump(array, 2);
}

}  // namespace summaryd
