#include "summaryd/daemon/stderr_follow_ups.h"

#include "absl/strings/str_format.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/render.h"
#include "summaryd/notify/pending.h"

namespace summaryd {
namespace {

using v1::Incident;

// An alert line names one tensor. What joins this soon after it is named at once, as it would be in
// a receiver's first message.
constexpr double kGatherSeconds = 0.1;
constexpr size_t kMaxWaitingLines = 1000;

// The names after the first `told`, without the one that the alert line has.
Incident UntoldNames(const Incident& incident, uint64_t told) {
  Incident untold;
  // A watch's damage explains whatever was logged after it.
  if (incident.diverged() && incident.first().has_watched()) return untold;
  untold.set_name_count(incident.name_count() - told);
  for (auto i = static_cast<int>(std::min<uint64_t>(told, kMaxNames)); i < incident.names_size();
       ++i) {
    if (incident.names(i) == FullName(incident.first())) {
      untold.set_name_count(std::max<uint64_t>(untold.name_count(), 1) - 1);
    } else {
      untold.add_names(incident.names(i));
    }
  }
  return untold;
}

}  // namespace

void StderrFollowUps::Review(const Ledger& ledger, double now_unix_seconds, bool all) {
  std::vector<const Incident*> incidents(ledger.index().changed().begin(),
                                         ledger.index().changed().end());
  for (const auto& [due, incident] : waiting_) {
    if (due > now_unix_seconds && !all) break;
    incidents.push_back(incident);
  }
  for (const Incident* incident : incidents) {
    if (incident->severity() >= Incident::SEVERITY_WARNING)
      ReviewIncident(*incident, ledger.IsLive(*incident), now_unix_seconds);
  }
}

void StderrFollowUps::ReviewIncident(const Incident& incident, bool live, double now_unix_seconds) {
  const auto [place, is_new] = states_.try_emplace(&incident);
  State& state = place->second;
  if (is_new) {
    state.opened_unix_seconds = now_unix_seconds;
    state.told.set_name_count(incident.name_count() == 1 ? 1 : 0);
    state.told.set_paged_unix_seconds(now_unix_seconds);
  }
  waiting_.erase({state.due_unix_seconds, &incident});
  const std::optional<double> due = FollowUpDue(state.told, incident, live);
  if (!due) return;
  const double gathered = state.opened_unix_seconds + kGatherSeconds;
  const bool is_gathering = now_unix_seconds < gathered || state.due_unix_seconds == gathered;
  state.due_unix_seconds = is_gathering ? std::min(*due, gathered) : *due;
  if (state.due_unix_seconds > now_unix_seconds) {
    waiting_.emplace(state.due_unix_seconds, &incident);
    return;
  }
  state.due_unix_seconds = 0;
  std::vector<v1::Notice>& lines = lines_[incident.job_id()];
  for (const std::string& names :
       NameLines(UntoldNames(incident, state.told.name_count()), 0, 500, 100)) {
    if (names.empty() || lines.size() >= kMaxWaitingLines) break;
    v1::Notice& notice = lines.emplace_back();
    notice.set_text(absl::StrFormat("incident %s in run %s has spread to %s",
                                    Printable(incident.id()), Quoted(incident.run()), names));
    notice.set_key(notice.text());
  }
  state.told.set_name_count(incident.name_count());
  state.told.set_paged_unix_seconds(now_unix_seconds);
  if (!is_gathering) state.told.set_follow_ups(state.told.follow_ups() + 1);
}

std::vector<v1::Notice> StderrFollowUps::Take(uint64_t job_id) {
  auto found = lines_.extract(job_id);
  return found ? std::move(found.mapped()) : std::vector<v1::Notice>();
}

}  // namespace summaryd
