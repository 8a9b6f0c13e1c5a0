#include "summaryd/alerts/job_incidents.h"

#include <algorithm>
#include <ranges>

#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

// Failures of one job that are further apart than this get separate incidents.
constexpr double kSameFailureSeconds = 60;
// No record has this position, in either lane.
constexpr uint64_t kFinishPosition = uint64_t{Incident::REASON_FINISHED} << 56U;

}  // namespace

const Incident* JobIncidents::Connect(const v1::StreamHeader& stream, double unix_seconds) {
  const uint64_t id = stream.stream_id();
  ledger_->AddLive(stream);
  const Incident* resolved = nullptr;
  for (Incident* incident : index_->All(List::WithMember(id))) {
    const Incident::Member& member = *MemberOf(*incident, id);
    if (member.lost()) {
      index_->EditMember(*incident, id).clear_lost();
      if (incident->state() == Incident::STATE_ENDED) incident->set_state(Incident::STATE_FIRING);
    }
    if (!member.silent()) continue;
    index_->EditMember(*incident, id).clear_silent();
    if (std::ranges::any_of(incident->members(), &Incident::Member::silent)) continue;
    MarkResolved(*incident, unix_seconds);
    resolved = incident;
  }
  return resolved;
}

Incident* JobIncidents::IncidentForFailure(const v1::StreamHeader& stream, const v1::Record& record,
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
  Incident* diverged = ledger_->LatestOpen(all, stream, [&](const Incident& other) {
    return (other.diverged() || other.has_exit()) && explains(other);
  });
  return diverged != nullptr ? diverged : ledger_->LatestOpen(all, stream, explains);
}

Incident* JobIncidents::OnExit(const v1::StreamHeader& stream, const v1::Record& record,
                               Rules rules) {
  if (record.exit().kind() == v1::Exit::KIND_NORMAL) return nullptr;
  const bool failed = record.exit().kind() == v1::Exit::KIND_FAILED;
  const Reason reason = failed ? Incident::REASON_FAILED : Incident::REASON_DIED;
  Verdict verdict = VerdictOf(FindRule(rules, reason, stream.run()),
                              failed ? Incident::SEVERITY_CRITICAL : Incident::SEVERITY_WARNING);
  // If a rule asked the job to end, no rank's exit is a new failure.
  const bool stopped = IsStop(record.exit());
  Incident* incident = ledger_->LatestOpen(
      List::WithStop(stream.job_id()), stream,
      [&](const Incident& other) { return !IsEnding(other) && (stopped || IsStop(other.exit())); });
  if (incident != nullptr || stopped) verdict = {};
  if (incident == nullptr) incident = IncidentForFailure(stream, record, verdict.severity);
  if (incident == nullptr && verdict.ignored()) return nullptr;
  const double seen = record.wall_time_unix_seconds();
  if (incident == nullptr)
    incident = &ledger_->Open(stream, reason, record.sequence(), record.step(), seen);
  index_->EditMember(*incident, stream.stream_id(), record.sequence());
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
  return ledger_->ApplyVerdict(*incident, verdict) || alarming ? incident : nullptr;
}

void JobIncidents::End(const v1::StreamHeader& stream, uint64_t sequence) {
  ledger_->RemoveLive(stream.stream_id());
  for (Incident* incident : index_->All(List::OfJob(stream.job_id()))) {
    if (incident->state() != Incident::STATE_FIRING) continue;
    const Incident::Member* member = MemberOf(*incident, stream.stream_id());
    if (member != nullptr && !member->exited()) {
      index_->EditMember(*incident, stream.stream_id(), sequence).set_exited(true);
    }
    EndIfOver(*incident);
  }
}

void JobIncidents::EndIfOver(Incident& incident) {
  const auto is_gone = [](const Incident::Member& member) {
    return member.exited() || member.lost();
  };
  if (std::ranges::all_of(incident.members(), is_gone) && !ledger_->IsLive(incident)) {
    index_->Edit(incident).set_state(Incident::STATE_ENDED);
  }
}

const Incident* JobIncidents::Finish(const v1::StreamHeader& stream, const v1::Record& exit,
                                     std::span<const Incident::Tensor> last_scalars, Rules rules) {
  const Rule* rule = FindRule(rules, Incident::REASON_FINISHED, stream.run());
  if (rule == nullptr || rule->severity == Incident::SEVERITY_UNSPECIFIED ||
      exit.exit().cut_short() || stream.rank() != 0 || !stream.subrun().empty() ||
      ledger_->AnnouncedAt(stream, kFinishPosition) != nullptr) {
    return nullptr;
  }
  const bool goes_on =
      std::ranges::any_of(ledger_->live() | std::views::values, [&](const auto& other) {
        return other.job_id() == stream.job_id() && other.rank() == 0 && other.subrun().empty();
      });
  const Incident* failure =
      index_->Latest(List::OfJob(stream.job_id()), [&](const Incident& other) {
        return (other.has_exit() || !other.stop_rule().empty()) && ledger_->Concerns(other, stream);
      });
  if (goes_on || failure != nullptr) return nullptr;
  const double unix_seconds = exit.wall_time_unix_seconds();
  Incident& incident =
      ledger_->Open(stream, Incident::REASON_FINISHED, kFinishPosition, exit.step(), unix_seconds);
  incident.set_state(Incident::STATE_ENDED);
  incident.set_severity(rule->severity.value_or(Incident::SEVERITY_INFO));
  incident.set_rule(rule->name);
  incident.set_routed_only(rule->notify.has_value());
  if (rule->notify) incident.mutable_notify()->Add(rule->notify->begin(), rule->notify->end());
  if (stream.started_unix_seconds() > 0)
    incident.set_duration_seconds(std::max(unix_seconds - stream.started_unix_seconds(), 0.0));
  incident.mutable_last_scalars()->Add(last_scalars.begin(), last_scalars.end());
  index_->EditMember(incident, stream.stream_id()).set_exited(true);
  return ledger_->Announce(&incident, stream, kFinishPosition);
}

const Incident* JobIncidents::Lose(const v1::StreamHeader& stream, int64_t step,
                                   double unix_seconds, Rules rules) {
  for (Incident* other : index_->All(List::OfJob(stream.job_id()))) {
    if (other->state() != Incident::STATE_FIRING || other->reason() == Incident::REASON_LOST)
      continue;
    if (MemberOf(*other, stream.stream_id()) != nullptr)
      index_->EditMember(*other, stream.stream_id()).set_lost(true);
    EndIfOver(*other);
  }
  const Verdict verdict =
      VerdictOf(FindRule(rules, Incident::REASON_LOST, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored()) return nullptr;
  Incident* incident = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_LOST), [&](const Incident& other) {
        return stream.started_unix_seconds() <= other.opened_unix_seconds() &&
               (other.state() == Incident::STATE_FIRING || CanRelapse(other, unix_seconds));
      });
  if (incident == nullptr)
    incident =
        &ledger_->Open(stream, Incident::REASON_LOST, SequenceAt(unix_seconds), step, unix_seconds);
  index_->EditMember(*incident, stream.stream_id()).set_silent(true);
  const bool relapse = MarkActive(*incident, step, unix_seconds);
  return ledger_->ApplyVerdict(*incident, verdict) || relapse ? incident : nullptr;
}

}  // namespace summaryd
