// `alerts` and `explain`, which read the journals.
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/story.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"
#include "summaryd/config/words.h"

namespace summaryd::cli {
namespace {

using v1::Incident;

constexpr int kFollowPollMs = 300;

// The journals at and below a folder.
class Journals {
 public:
  explicit Journals(std::string logdir) : logdir_(std::move(logdir)) {}

  // The incidents of each folder whose journals have changed since the last call, oldest first.
  std::vector<Incident> ReadChanged() {
    JournalReader reader;
    ForEachFolder({.root = logdir_, .relative = ""}, [&](const Location& folder) {
      const uint64_t size = SizeOfJournals(folder.path());
      if (std::exchange(sizes_[folder.relative], size) != size)
        reader.ReadFolder(RealDisk(), folder);
      return true;
    });
    for (const std::string& problem : reader.problems()) {
      if (problems_.insert(problem).second) Tell("warning: " + Printable(problem, 1000));
    }
    return reader.Incidents();
  }

 private:
  std::string logdir_;
  std::map<std::string, uint64_t> sizes_;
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

// Prints each incident again whenever it has news. Ends when nobody reads stdout.
int Follow(Journals& journals, const Filter& filter, bool json) {
  TablePrinter table;
  std::vector<TablePrinter::Row> rows;
  if (!json) rows.push_back(Heading());
  std::map<std::string, std::string> shown;
  pollfd output = {.fd = STDOUT_FILENO, .events = 0, .revents = 0};
  do {
    for (const Incident& incident : journals.ReadChanged()) {
      const std::string gist =
          absl::StrCat(incident.severity(), " ", incident.state(), " ", Title(incident));
      if (!filter.Passes(incident) || std::exchange(shown[incident.id()], gist) == gist) continue;
      rows.push_back(json ? TablePrinter::Row{Dump(ToJson(incident))} : RowOf(incident));
    }
    table.Print(std::exchange(rows, {}));
  } while (std::cout && poll(&output, 1, kFollowPollMs) <= 0);
  return 0;
}

}  // namespace

int Alerts(const AlertsFlags& flags) {
  const absl::StatusOr<Filter> filter = Filter::Of(flags);
  if (!filter.ok()) return Fail(filter.status());
  if (const auto names = ListDirectory(flags.logdir); !names.ok()) return Fail(names.status());
  Journals journals(flags.logdir);
  if (flags.follow) return Follow(journals, *filter, flags.json);

  std::vector<Incident> incidents = journals.ReadChanged();
  const size_t hidden =
      std::erase_if(incidents, [&](const Incident& incident) { return !filter->Passes(incident); });
  if (flags.json) {
    Json array = Json::array();
    for (const Incident& incident : incidents) array.push_back(ToJson(incident));
    std::cout << Dump(array, 2) << '\n';
  } else if (incidents.empty()) {
    std::cout << "No incidents in " << Printable(flags.logdir, 1000)
              << (hidden == 0 ? "" : absl::StrCat(" match; the filters hide ", hidden)) << ".\n";
  } else {
    std::vector<TablePrinter::Row> rows = {Heading()};
    std::ranges::transform(incidents, std::back_inserter(rows), RowOf);
    TablePrinter().Print(rows);
  }
  return 0;
}

int Explain(const std::string& id, const std::string& logdir) {
  if (const auto names = ListDirectory(logdir); !names.ok()) return Fail(names.status());
  const std::vector<Incident> incidents = Journals(logdir).ReadChanged();
  const auto matches = [start = absl::AsciiStrToLower(id)](const Incident& incident) {
    return incident.id().starts_with(start);
  };
  const auto count = std::ranges::count_if(incidents, matches);
  if (count == 0) {
    return Fail(Invalid("no incident %s in %s; `summaryd alerts` lists them", Quoted(id),
                        Printable(logdir, 1000)));
  }
  if (count > 1)
    return Fail(Invalid("%d incidents start with %s; give more of the id", count, Quoted(id)));
  std::cout << Story(*std::ranges::find_if(incidents, matches), incidents);
  return 0;
}

}  // namespace summaryd::cli
