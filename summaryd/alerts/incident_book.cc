#include "summaryd/alerts/incident_book.h"

#include <algorithm>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {

using v1::Incident;

namespace {

// Whether a watch made the finding in mid-step for a logged tag that the rules rate below critical.
bool IsExcusedByItsPrompt(Rules rules, const std::string& run, const v1::Record& record) {
  if (record.finding().prompted_by().empty()) return false;
  v1::Record logged = record;
  logged.set_tag(record.finding().prompted_by());
  return GradeFinding(rules, run, logged).severity < Incident::SEVERITY_CRITICAL;
}

}  // namespace

Incident* IncidentBook::OnCustomAlert(const v1::StreamHeader& stream, const v1::Record& record,
                                      Rules rules) {
  const v1::Finding::Custom& alert = record.finding().custom();
  const auto asked = static_cast<Severity>(
      std::clamp<uint32_t>(alert.severity(), Incident::SEVERITY_INFO, Incident::SEVERITY_CRITICAL));
  const Verdict verdict = VerdictOf(FindRule(rules, Incident::REASON_CUSTOM, stream.run()), asked);
  if (verdict.ignored()) return nullptr;
  const double seen = record.wall_time_unix_seconds();
  const std::string text = RepairUtf8(alert.text(), kMaxAlertBytes);
  Incident* incident = ledger_.LatestOpen(
      IncidentIndex::List::WithReason(stream.job_id(), Incident::REASON_CUSTOM), stream,
      [&](const Incident& other) { return other.custom_text() == text; });
  if (incident == nullptr) {
    incident =
        &ledger_.Open(stream, Incident::REASON_CUSTOM, record.sequence(), record.step(), seen);
    incident->set_custom_text(text);
  }
  index().EditMember(*incident, stream.stream_id(), record.sequence());
  AddRank(*incident, stream.rank());
  MarkActive(*incident, record.step(), seen);
  return ledger_.ApplyVerdict(*incident, verdict) ? incident : nullptr;
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const v1::Record& record,
                                       Rules rules) {
  const bool replayed = index().IsApplied(stream.stream_id(), record.sequence());
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const auto note_recovery = [&](Incident& incident) {
    index().EditMember(incident, stream.stream_id(), record.sequence());
    if (IsDivergence(record)) incident.clear_diverged();
  };
  const bool stalled = finding.harm() == v1::Finding::HARM_STALLED;
  const Reason stall =
      finding.without_scaler() ? Incident::REASON_STALLED : Incident::REASON_SCALER;
  const Reason reason = stalled ? stall : Incident::REASON_NONFINITE;
  Incident* news = nullptr;
  if (replayed) {
    news = ledger_.AnnouncedAt(stream, record.sequence());
  } else if (finding.has_custom()) {
    news = OnCustomAlert(stream, record, rules);
  } else if (finding.skips().of_updates() > 0) {
    news = watches_.OnSkipShare(stream, record, rules);
  } else if (finding.recovered()) {
    news = tensors_.Recover(stream, reason, KeyOf(record), seen, note_recovery);
  } else if (stalled) {
    news = watches_.OnStall(stream, record, reason, rules);
  } else if (finding.has_unchecked()) {
    news = watches_.OnUnchecked(stream, record, rules);
  } else if (finding.has_spike()) {
    news = watches_.OnSpike(stream, record, rules);
  } else if (finding.has_skips()) {
    watches_.CountSkips(stream, record);
  } else if (record.has_finding()) {
    if (IsExcusedByItsPrompt(rules, stream.run(), record)) return {};
    const Verdict verdict = GradeFinding(rules, stream.run(), record);
    const Incident* holder = tensors_.HolderOf(stream, reason, KeyOf(record));
    const bool over = finding.receded() && verdict.severity < Incident::SEVERITY_WARNING &&
                      holder != nullptr && holder->severity() > verdict.severity;
    news = over ? tensors_.Recover(stream, reason, KeyOf(record), seen, note_recovery)
                : tensors_.OnBadValue(stream, record, verdict);
  } else if (record.has_exit()) {
    news = jobs_.OnExit(stream, record, rules);
  }
  if (!replayed) ledger_.Announce(news, stream, record.sequence());
  if (record.has_exit()) jobs_.End(stream, record.sequence());
  return {.incident = news, .replayed = replayed};
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const Breach& breach,
                                       uint64_t sequence, double unix_seconds) {
  const uint64_t position = (sequence != 0 ? sequence : SequenceAt(unix_seconds)) |
                            (static_cast<uint64_t>(breach.reason) << 56U);
  if (sequence != 0 && index().IsDataApplied(stream.stream_id(), breach.reason, sequence)) {
    return {.incident = ledger_.AnnouncedAt(stream, position), .replayed = true};
  }
  const auto note = [&](Incident& incident) {
    index().NoteDataApplied(incident, stream.stream_id(), sequence);
  };
  // The user may have given the record any time, even one before the stream began.
  const double seen = std::max(unix_seconds, stream.started_unix_seconds());
  const uint64_t key = StableHash(breach.tensor.name());
  Incident* news = breach.recovered ? tensors_.Recover(stream, breach.reason, key, seen, note)
                                    : tensors_.OnBreach(stream, breach, key, position, seen, note);
  if (news != nullptr && breach.reason == Incident::REASON_SPIKE)
    watches_.ShareSpikeEvidence(stream);
  return {.incident = ledger_.Announce(news, stream, position)};
}

}  // namespace summaryd
