#include "summaryd/alerts/quiet_incidents.h"

#include "summaryd/alerts/incident.h"

namespace summaryd {

using v1::Incident;

const Incident* QuietIncidents::MarkQuiet(const v1::StreamHeader& stream, int64_t step,
                                          double unix_seconds, double quiet_seconds,
                                          const Verdict& verdict) {
  Incident* incident = index_->Latest(List::WithReason(stream.job_id(), Incident::REASON_QUIET),
                                      [&](const Incident& other) {
                                        return ledger_->Concerns(other, stream) &&
                                               (other.state() == Incident::STATE_FIRING ||
                                                CanRelapse(other, unix_seconds - quiet_seconds));
                                      });
  if (incident != nullptr && incident->state() == Incident::STATE_FIRING) return nullptr;
  if (incident == nullptr)
    incident = &ledger_->Open(stream, Incident::REASON_QUIET, SequenceAt(unix_seconds), step,
                              unix_seconds);
  incident->set_step(step);
  incident->set_quiet_seconds(quiet_seconds);
  index_->EditMember(*incident, stream.stream_id());
  MarkActive(*incident, step, unix_seconds);
  ledger_->ApplyVerdict(*incident, verdict);
  return incident;
}

const Incident* QuietIncidents::NoteActivity(const v1::StreamHeader& stream, double unix_seconds) {
  Incident* quiet =
      ledger_->LatestOpen(List::WithReason(stream.job_id(), Incident::REASON_QUIET), stream,
                          [](const Incident& incident) { return !incident.has_exit(); });
  if (quiet != nullptr) MarkResolved(index_->Edit(*quiet), unix_seconds);
  return quiet;
}

}  // namespace summaryd
