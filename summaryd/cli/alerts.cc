// `summaryd alerts`.
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/render.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/origin.h"
#include "summaryd/cli/table.h"
#include "summaryd/config/words.h"
#include "summaryd/v1/incidents.pb.h"

namespace summaryd::cli {
namespace {

using v1::Incident;

constexpr int kFollowPollMs = 300;

// Lists the incidents of a folder or of a daemon.
class IncidentLister {
 public:
  explicit IncidentLister(Reads reads) : reads_(std::move(reads)) {}

  // All of them, oldest first, or none if nothing has changed since the last call.
  absl::StatusOr<std::vector<Incident>> ListIfChanged() {
    SUMMARYD_ASSIGN_OR_RETURN(
        const std::string bytes,
        reads_({.caller = {}, .method = kListIncidents, .request = request_.SerializeAsString()}));
    v1::ListIncidentsResponse response;
    if (!response.ParseFromString(bytes)) return absl::InternalError("the answer is no summaryd's");
    request_.set_version(response.version());
    for (const std::string& problem : response.problems()) {
      if (problems_.insert(problem).second) Tell("warning: " + problem);
    }
    return std::vector(response.incidents().begin(), response.incidents().end());
  }

 private:
  Reads reads_;
  v1::ListIncidentsRequest request_;
  std::set<std::string> problems_;
};

class Filter {
 public:
  static absl::StatusOr<Filter> Of(const AlertsFlags& flags) {
    Filter filter;
    filter.flags_ = &flags;
    for (const std::string& word : flags.reasons) {
      SUMMARYD_ASSIGN_OR_RETURN(const int reason, ParseKeyword(word, ReasonWords(), "reason"));
      filter.reasons_.insert(reason);
    }
    for (const std::string& word : flags.states) {
      SUMMARYD_ASSIGN_OR_RETURN(const int state, ParseKeyword(word, StateWords(), "state"));
      filter.states_.insert(state);
    }
    if (!flags.severity.empty()) {
      SUMMARYD_ASSIGN_OR_RETURN(
          const int above_info,
          ParseKeyword(flags.severity, SeverityWords().subspan(1), "severity"));
      filter.severity_ = Incident::SEVERITY_INFO + above_info;
    }
    if (!flags.since.empty()) {
      SUMMARYD_ASSIGN_OR_RETURN(const Duration since, ParseDuration(flags.since));
      filter.since_ = UnixSeconds() - std::chrono::duration<double>(since).count();
    }
    return filter;
  }

  bool Passes(const Incident& incident) const {
    const auto named = [&](const Incident::Tensor& tensor) {
      return AnyGlobMatches(flags_->tensors, tensor.name());
    };
    return AnyGlobMatches(flags_->runs, incident.run()) &&
           (flags_->tensors.empty() || (incident.has_first() && named(incident.first())) ||
            std::ranges::any_of(incident.followed(), named)) &&
           (reasons_.empty() || reasons_.contains(incident.reason())) &&
           (states_.empty() || states_.contains(incident.state())) &&
           incident.severity() >= severity_ &&
           (!since_ ||
            std::max(incident.updated_unix_seconds(), incident.resolved_unix_seconds()) >= *since_);
  }

  // Whether the table only counts the incident. A filter that singles out info asks for its rows.
  bool Folds(const Incident& incident) const {
    const bool is_asked = flags_->all || flags_->json || !flags_->severity.empty() ||
                          !reasons_.empty() || !flags_->tensors.empty();
    return !is_asked && incident.severity() < Incident::SEVERITY_WARNING;
  }

 private:
  const AlertsFlags* flags_ = nullptr;
  std::set<int> reasons_;
  std::set<int> states_;
  int severity_ = 0;
  std::optional<double> since_;
};

TablePrinter::Row Heading() { return {"ID", "OPENED (UTC)", "SEVERITY", "STATE", "RUN", "WHAT"}; }

TablePrinter::Row RowOf(const Incident& incident) {
  std::string opened = Timestamp(incident.opened_unix_seconds()).substr(0, 16);
  opened[10] = ' ';
  return {Printable(incident.id()),
          opened,
          WordOf(incident.severity()),
          WordOf(incident.state()) + (incident.silenced_by().empty() ? "" : " (silenced)"),
          Printable(incident.run(), 1100),
          Headline(incident) + (incident.followed_count() == 0
                                    ? ""
                                    : absl::StrCat(", then ", incident.followed_count(), " more"))};
}

void PrintFolded(size_t count) {
  std::cout << Plural(count, "info incident") << " not shown; --all lists "
            << (count == 1 ? "it" : "them") << ".\n"
            << std::flush;
}

// Prints each incident again whenever it has news. Ends when nobody reads stdout.
int Follow(IncidentLister& lister, std::vector<Incident> incidents, const Filter& filter,
           bool json) {
  TablePrinter table;
  std::vector<TablePrinter::Row> rows;
  if (!json) rows.push_back(Heading());
  std::map<std::string, std::string> shown;
  std::set<std::string> folded;
  pollfd output = {.fd = STDOUT_FILENO, .events = 0, .revents = 0};
  for (bool was_ok = true;;) {
    const size_t were_folded = folded.size();
    for (const Incident& incident : incidents) {
      const std::string gist =
          absl::StrCat(incident.severity(), " ", incident.state(), " ", Title(incident));
      if (!filter.Passes(incident) || std::exchange(shown[incident.id()], gist) == gist) continue;
      if (filter.Folds(incident)) {
        folded.insert(incident.id());
      } else {
        rows.push_back(json ? TablePrinter::Row{Dump(ToJson(incident))} : RowOf(incident));
      }
    }
    table.Print(std::exchange(rows, {}));
    if (folded.size() > were_folded) PrintFolded(folded.size());
    if (!std::cout || poll(&output, 1, kFollowPollMs) > 0) return 0;
    absl::StatusOr<std::vector<Incident>> changed = lister.ListIfChanged();
    if (std::exchange(was_ok, changed.ok()) && !changed.ok())
      Tell("warning: " + MessageOf(changed.status()) + "; trying again");
    incidents = std::move(changed).value_or(std::vector<Incident>());
  }
}

}  // namespace

int Alerts(const AlertsFlags& flags) {
  const absl::StatusOr<Filter> filter = Filter::Of(flags);
  if (!filter.ok()) return Fail(filter.status());
  const absl::StatusOr<Origin> origin = OriginOf(flags.logdir, flags.address);
  if (!origin.ok()) return Fail(origin.status());
  IncidentLister lister(origin->reads);
  absl::StatusOr<std::vector<Incident>> listed = lister.ListIfChanged();
  if (!listed.ok()) return Fail(origin->Explained(listed.status()));
  std::vector<Incident>& incidents = *listed;
  if (flags.follow) return Follow(lister, incidents, *filter, flags.json);

  const size_t hidden =
      std::erase_if(incidents, [&](const Incident& incident) { return !filter->Passes(incident); });
  if (flags.json) {
    Json array = Json::array();
    for (const Incident& incident : incidents) array.push_back(ToJson(incident));
    std::cout << Dump(array, 2) << '\n';
  } else if (incidents.empty()) {
    std::cout << "No incidents in " << Printable(origin->name, 1000)
              << (hidden == 0 ? "" : absl::StrCat(" match; the filters hide ", hidden)) << ".\n";
  } else {
    const size_t folded =
        std::erase_if(incidents, [&](const Incident& incident) { return filter->Folds(incident); });
    std::vector<TablePrinter::Row> rows = {Heading()};
    std::ranges::transform(incidents, std::back_inserter(rows), RowOf);
    if (!incidents.empty()) TablePrinter().Print(rows);
    if (folded > 0) PrintFolded(folded);
  }
  return 0;
}

}  // namespace summaryd::cli
