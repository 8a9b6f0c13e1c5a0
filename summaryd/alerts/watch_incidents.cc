#include "summaryd/alerts/watch_incidents.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

// A watch reports the spikes of this many steps as one. Its steps may be one ahead of the job's.
constexpr int64_t kStepsOfOneSpike = 10;
constexpr size_t kSpikesSearched = 16;

bool IsOfAWatch(const Incident& spike) { return spike.rule().empty(); }

}  // namespace

Incident* WatchIncidents::OnStall(const v1::StreamHeader& stream, const v1::Record& record,
                                  Reason reason, Rules rules) {
  const Breach breach = {
      .reason = reason,
      .recovered = false,
      .verdict = VerdictOf(FindRule(rules, reason, stream.run()), Incident::SEVERITY_CRITICAL),
      .tensor = TensorOf(stream, record, {})};
  return tensors_->OnBreach(stream, breach, KeyOf(record), record.sequence(),
                            record.wall_time_unix_seconds(), [&](Incident& incident) {
                              AddSkips(incident, stream.stream_id(), record.sequence(),
                                       record.finding().skips().for_damage());
                            });
}

Incident* WatchIncidents::OnSpike(const v1::StreamHeader& stream, const v1::Record& record,
                                  Rules rules) {
  const Rule* rule = FindRule(rules, Incident::REASON_SPIKE, stream.run(), record.tag());
  if (rule != nullptr && rule->severity == Incident::SEVERITY_UNSPECIFIED) return nullptr;
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  Incident* incident = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_SPIKE),
      [&](const Incident& other) {
        return IsOfAWatch(other) && other.step() == record.step() &&
               !Contains(other.ranks(), stream.rank());
      },
      kSpikesSearched);
  const bool is_new = incident == nullptr;
  if (is_new) {
    incident =
        &ledger_->Open(stream, Incident::REASON_SPIKE, record.sequence(), record.step(), seen);
    incident->set_severity(Incident::SEVERITY_INFO);
    MarkResolved(*incident, seen);
  }
  index_->EditMember(*incident, stream.stream_id(), record.sequence());
  AddRank(*incident, stream.rank());
  // The ranks share their gradients, so the one whose loss rose has the batch that matters.
  if (is_new || finding.watched().phase() < incident->watched_spike().phase()) {
    Incident::Tensor tensor;
    tensor.set_name(record.tag());
    tensor.set_step(record.step());
    tensor.mutable_counts()->set_size(1);
    tensor.set_value(finding.spike().value());
    tensor.set_complaint(absl::StrFormat("a jump from about %.4g", finding.spike().usual()));
    *incident->mutable_first() = WithOrigin(std::move(tensor), stream, seen);
    *incident->mutable_watched_spike() = finding.watched();
  }
  ShareSpikeEvidence(stream);
  return is_new ? incident : nullptr;
}

Incident* WatchIncidents::OnUnchecked(const v1::StreamHeader& stream, const v1::Record& record,
                                      Rules rules) {
  constexpr Reason kReason = Incident::REASON_UNCHECKED;
  const Verdict verdict =
      VerdictOf(FindRule(rules, kReason, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored()) return nullptr;
  const v1::Finding::Unchecked& report = record.finding().unchecked();
  const double seen = record.wall_time_unix_seconds();
  const uint64_t process = ProcessOf(stream);
  Incident* incident =
      index_->Latest(List::WithReason(stream.job_id(), kReason), [&](const Incident& other) {
        return other.unchecked().what() == report.what() &&
               (ledger_->Concerns(other, stream) ||
                std::ranges::count(other.members(), process, &Incident::Member::process) > 0);
      });
  if (incident == nullptr) {
    incident = &ledger_->Open(stream, kReason, record.sequence(), record.step(), seen);
    *incident->mutable_unchecked() = report;
  }
  index_->EditMember(*incident, stream.stream_id(), record.sequence()).set_process(process);
  AddRank(*incident, stream.rank());
  MarkActive(*incident, record.step(), seen);
  return ledger_->ApplyVerdict(*incident, verdict) ? incident : nullptr;
}

void WatchIncidents::CountSkips(const v1::StreamHeader& stream, const v1::Record& record) {
  const v1::Finding::Skips& skips = record.finding().skips();
  const uint64_t id = stream.stream_id();
  if (skips.for_spikes() > 0) {
    if (Incident* spike = index_->Latest(List::WithMember(id), [](const Incident& incident) {
          return incident.reason() == Incident::REASON_SPIKE && IsOfAWatch(incident);
        })) {
      AddSkips(*spike, id, record.sequence(), skips.for_spikes());
    }
  }
  if (skips.for_damage() == 0) return;
  for (Incident* incident : index_->All(List::WithMember(id))) {
    const bool is_damage = incident->reason() == Incident::REASON_NONFINITE && incident->diverged();
    if (incident->state() == Incident::STATE_FIRING &&
        (is_damage || incident->reason() == Incident::REASON_STALLED)) {
      AddSkips(*incident, id, record.sequence(), skips.for_damage());
    }
  }
}

void WatchIncidents::ShareSpikeEvidence(const v1::StreamHeader& stream) {
  const auto all = index_->All(List::WithReason(stream.job_id(), Incident::REASON_SPIKE));
  // Findings overtake data, so a rule's incident may come long after the watch's.
  const auto recent = all.last(std::min(all.size(), kSpikesSearched));
  for (Incident* ruled : recent) {
    if (IsOfAWatch(*ruled) || ruled->has_watched_spike()) continue;
    const auto watched =
        std::ranges::find_if(all | std::views::reverse, [&](const Incident* other) {
          const double later =
              static_cast<double>(ruled->step()) - static_cast<double>(other->step());
          return IsOfAWatch(*other) && later >= -1 && later <= kStepsOfOneSpike;
        });
    if (watched.base() != all.begin())
      *index_->Edit(*ruled).mutable_watched_spike() = (*watched)->watched_spike();
  }
}

void WatchIncidents::AddSkips(Incident& incident, uint64_t stream_id, uint64_t sequence,
                              uint64_t count) {
  Incident::Member& member = index_->EditMember(incident, stream_id, sequence);
  member.set_skipped(member.skipped() + count);
  incident.set_skipped(std::max(incident.skipped(), member.skipped()));
}

}  // namespace summaryd
