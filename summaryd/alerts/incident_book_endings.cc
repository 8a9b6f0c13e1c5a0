// The part of IncidentBook that follows how a job ends: it exits, fails, is lost or goes quiet.
#include <algorithm>

#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/incident_book.h"

namespace summaryd {
namespace {

using v1::Incident;

// Failures of one job that are further apart than this get separate incidents.
constexpr double kSameFailureSeconds = 60;

}  // namespace

Incident* IncidentBook::IncidentForFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                           Severity severity) const {
  const auto explains = [&](const Incident& other) {
    if (record.exit().has_attempt() && other.has_first() &&
        other.attempt() != record.exit().attempt())
      return false;
    if (other.has_exit() &&
        record.wall_time_unix_seconds() > other.updated_unix_seconds() + kSameFailureSeconds)
      return false;
    const bool at_once =
        !other.has_first() || AreNeighbours(record.step(), LatestTensor(other).step());
    return CanExplain(other, at_once ? Incident::SEVERITY_WARNING : severity);
  };
  const List all = List::OfJob(stream.job_id());
  Incident* diverged = LatestOpen(all, stream, [&](const Incident& other) {
    return (other.diverged() || other.has_exit()) && explains(other);
  });
  return diverged != nullptr ? diverged : LatestOpen(all, stream, explains);
}

Incident* IncidentBook::OnFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                  Rules rules) {
  const bool failed = record.exit().kind() == v1::Exit::KIND_FAILED;
  const Reason reason = failed ? Incident::REASON_FAILED : Incident::REASON_DIED;
  Verdict verdict = VerdictOf(FindRule(rules, reason, stream.run()),
                              failed ? Incident::SEVERITY_CRITICAL : Incident::SEVERITY_WARNING);
  // If a rule asked the job to end, no rank's exit is a new failure.
  const bool stopped = IsStop(record.exit());
  Incident* incident = LatestOpen(
      List::WithStop(stream.job_id()), stream,
      [&](const Incident& other) { return !IsEnding(other) && (stopped || IsStop(other.exit())); });
  if (incident != nullptr || stopped) verdict = {};
  if (incident == nullptr) incident = IncidentForFailure(stream, record, verdict.severity);
  if (incident == nullptr && verdict.ignored()) return nullptr;
  const double seen = record.wall_time_unix_seconds();
  if (incident == nullptr) incident = &Open(stream, reason, record.sequence(), record.step(), seen);
  index_.EditMember(*incident, stream.stream_id(), record.sequence());
  MarkActive(*incident, record.step(), seen);
  // One rank's exception says more than the deaths of the others.
  const bool says_more =
      !incident->has_exit() || (failed && incident->exit().kind() != v1::Exit::KIND_FAILED);
  // Receivers that were told of the incident must also be told of the failure.
  const bool alarming = says_more && incident->severity() >= Incident::SEVERITY_WARNING &&
                        verdict.severity >= Incident::SEVERITY_WARNING;
  if (alarming) incident->set_alarms(incident->alarms() + 1);
  if (says_more) *incident->mutable_exit() = record.exit();
  if (says_more && IsEnding(*incident)) {
    incident->set_reason(reason);
    incident->set_step(record.step());
    incident->set_rank(stream.rank());
    incident->set_host(stream.host());
  }
  return ApplyVerdict(*incident, verdict) || alarming ? incident : nullptr;
}

void IncidentBook::End(const v1::StreamHeader& stream, uint64_t sequence) {
  live_.erase(stream.stream_id());
  for (Incident* incident : index_.All(List::OfJob(stream.job_id()))) {
    if (incident->state() != Incident::STATE_FIRING) continue;
    const Incident::Member* member = MemberOf(*incident, stream.stream_id());
    if (member != nullptr && !member->exited()) {
      index_.EditMember(*incident, stream.stream_id(), sequence).set_exited(true);
    }
    EndIfOver(*incident);
  }
}

void IncidentBook::EndIfOver(Incident& incident) {
  const auto is_gone = [](const Incident::Member& member) {
    return member.exited() || member.lost();
  };
  if (std::ranges::all_of(incident.members(), is_gone) && !IsLive(incident)) {
    index_.Edit(incident).set_state(Incident::STATE_ENDED);
  }
}

const Incident* IncidentBook::Lose(const v1::StreamHeader& stream, int64_t step,
                                   double unix_seconds, Rules rules) {
  for (Incident* other : index_.All(List::OfJob(stream.job_id()))) {
    if (other->state() != Incident::STATE_FIRING || other->reason() == Incident::REASON_LOST)
      continue;
    if (MemberOf(*other, stream.stream_id()) != nullptr)
      index_.EditMember(*other, stream.stream_id()).set_lost(true);
    EndIfOver(*other);
  }
  const Verdict verdict =
      VerdictOf(FindRule(rules, Incident::REASON_LOST, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored()) return nullptr;
  Incident* incident = index_.Latest(
      List::WithReason(stream.job_id(), Incident::REASON_LOST), [&](const Incident& other) {
        return stream.started_unix_seconds() <= other.opened_unix_seconds() &&
               (other.state() == Incident::STATE_FIRING || CanRelapse(other, unix_seconds));
      });
  if (incident == nullptr)
    incident = &Open(stream, Incident::REASON_LOST, SequenceAt(unix_seconds), step, unix_seconds);
  index_.EditMember(*incident, stream.stream_id()).set_silent(true);
  const bool relapse = MarkActive(*incident, step, unix_seconds);
  return ApplyVerdict(*incident, verdict) || relapse ? incident : nullptr;
}

const Incident* IncidentBook::MarkQuiet(const v1::StreamHeader& stream, int64_t step,
                                        double unix_seconds, double quiet_seconds,
                                        const Verdict& verdict) {
  Incident* incident = index_.Latest(
      List::WithReason(stream.job_id(), Incident::REASON_QUIET), [&](const Incident& other) {
        return Concerns(other, stream) && (other.state() == Incident::STATE_FIRING ||
                                           CanRelapse(other, unix_seconds - quiet_seconds));
      });
  if (incident != nullptr && incident->state() == Incident::STATE_FIRING) return nullptr;
  if (incident == nullptr)
    incident = &Open(stream, Incident::REASON_QUIET, SequenceAt(unix_seconds), step, unix_seconds);
  incident->set_step(step);
  incident->set_quiet_seconds(quiet_seconds);
  index_.EditMember(*incident, stream.stream_id());
  MarkActive(*incident, step, unix_seconds);
  ApplyVerdict(*incident, verdict);
  return incident;
}

const Incident* IncidentBook::NoteActivity(const v1::StreamHeader& stream, double unix_seconds) {
  Incident* quiet = LatestOpen(List::WithReason(stream.job_id(), Incident::REASON_QUIET), stream,
                               [](const Incident& incident) { return !incident.has_exit(); });
  if (quiet != nullptr) MarkResolved(index_.Edit(*quiet), unix_seconds);
  return quiet;
}

}  // namespace summaryd
