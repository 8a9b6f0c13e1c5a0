#include "summaryd/alerts/ledger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxAnnouncements = 100;

}  // namespace

// A job's id can outlast its processes, as when a launcher reuses its port. So the stream must also
// have overlapped with the trouble.
bool Ledger::Concerns(const Incident& incident, const v1::StreamHeader& stream) const {
  return incident.job_id() == stream.job_id() &&
         (stream.started_unix_seconds() <= incident.updated_unix_seconds() ||
          std::ranges::any_of(incident.members(), [&](const Incident::Member& member) {
            return live_.contains(member.stream_id());
          }));
}

bool Ledger::IsLive(const Incident& incident) const {
  return std::ranges::any_of(live_,
                             [&](const auto& live) { return Concerns(incident, live.second); });
}

Incident* Ledger::LatestOpen(const List& list, const v1::StreamHeader& stream,
                             IncidentIndex::Predicate matches, size_t depth) const {
  return index_.Latest(
      list,
      [&](const Incident& incident) {
        return incident.state() != Incident::STATE_RESOLVED && matches(incident) &&
               Concerns(incident, stream);
      },
      depth);
}

const Incident* Ledger::StopFor(const v1::StreamHeader& stream) const {
  return LatestOpen(List::WithStop(stream.job_id()), stream, [](const Incident& incident) {
    return incident.state() == Incident::STATE_FIRING;
  });
}

Incident& Ledger::Open(const v1::StreamHeader& stream, Reason reason, uint64_t sequence,
                       int64_t step, double unix_seconds) {
  Incident incident;
  incident.set_id(Hex(StableHash(absl::StrCat(stream.stream_id(), ":", sequence)))
                      .substr(0, kIncidentIdDigits));
  incident.set_run(stream.run());
  incident.set_job_id(stream.job_id());
  incident.set_reason(reason);
  incident.set_step(step);
  incident.set_host(stream.host());
  incident.set_rank(stream.rank());
  incident.set_scheduler_job(stream.scheduler_job());
  incident.set_by_own_config(by_own_config_);
  incident.set_historic(historic_jobs_.contains(stream.job_id()));
  incident.set_opened_unix_seconds(unix_seconds);
  incident.set_updated_unix_seconds(unix_seconds);
  return index_.Add(std::move(incident));
}

bool Ledger::ApplyVerdict(Incident& incident, const Verdict& verdict) {
  const bool escalated = Escalate(incident, verdict);
  if (escalated && !incident.stop_rule().empty())
    index_.AddTo(List::WithStop(incident.job_id()), incident);
  return escalated;
}

Incident* Ledger::Announce(Incident* news, const v1::StreamHeader& stream, uint64_t position) {
  if (news == nullptr) return nullptr;
  Incident::Member& member = index_.EditMember(*news, stream.stream_id());
  if (member.announced_sequences_size() < kMaxAnnouncements) {
    member.add_announced_sequences(position);
    index_.AddTo(List::AnnouncedBy(stream.stream_id(), position), *news);
  }
  return news;
}

Incident* Ledger::AnnouncedAt(const v1::StreamHeader& stream, uint64_t position) const {
  const auto found = index_.All(List::AnnouncedBy(stream.stream_id(), position));
  return found.empty() ? nullptr : found.back();
}

void Ledger::Release(uint64_t job_id) {
  historic_jobs_.erase(job_id);
  for (Incident* incident : index_.All(List::OfJob(job_id))) {
    if (incident->historic() && incident->state() == Incident::STATE_FIRING)
      index_.Edit(*incident).clear_historic();
  }
}

}  // namespace summaryd
