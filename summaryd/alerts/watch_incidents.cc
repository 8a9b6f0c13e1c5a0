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
constexpr int kLaterSpikesListed = 20;

bool IsOfAWatch(const Incident& spike) { return spike.rule().empty(); }

// A `watch` of 0 stands for any watch of the stream, since an older runtime does not number them.
bool HasWatch(const Incident& incident, uint64_t stream_id, uint32_t watch) {
  const Incident::Member* member = MemberOf(incident, stream_id);
  return member != nullptr && (watch == 0 || Contains(member->watches(), watch));
}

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

Incident* WatchIncidents::OnSkipShare(const v1::StreamHeader& stream, const v1::Record& record,
                                      Rules rules) {
  constexpr Reason kReason = Incident::REASON_STALLED;
  const v1::Finding& finding = record.finding();
  const uint64_t id = stream.stream_id();
  const double seen = record.wall_time_unix_seconds();
  Incident* incident =
      index_->Latest(List::WithReason(stream.job_id(), kReason), [&](const Incident& other) {
        if (!other.has_skip_share()) return false;
        if (HasWatch(other, id, finding.watch()))
          return other.state() != Incident::STATE_RESOLVED || CanRelapse(other, seen);
        // Ranks skip the same updates, so they report at the same step.
        return other.step() == record.step() && !Contains(other.ranks(), stream.rank()) &&
               ledger_->Concerns(other, stream);
      });
  if (finding.recovered()) {
    if (incident == nullptr) return nullptr;
    index_->EditMember(*incident, id, record.sequence());
    if (incident->state() == Incident::STATE_RESOLVED) return nullptr;
    MarkResolved(*incident, seen);
    return incident;
  }
  const Verdict verdict =
      VerdictOf(FindRule(rules, kReason, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored()) return nullptr;
  if (incident == nullptr)
    incident = &ledger_->Open(stream, kReason, record.sequence(), record.step(), seen);
  *incident->mutable_skip_share() = finding.skips();
  AddSkips(*incident, id, record.sequence(), TotalOf(finding.skips()));
  index_->AddWatch(*incident, id, finding.watch());
  AddRank(*incident, stream.rank());
  const bool is_relapse = MarkActive(*incident, record.step(), seen);
  return ledger_->ApplyVerdict(*incident, verdict) || is_relapse ? incident : nullptr;
}

Incident* WatchIncidents::OnSpike(const v1::StreamHeader& stream, const v1::Record& record,
                                  Rules rules) {
  const Rule* rule = FindRule(rules, Incident::REASON_SPIKE, stream.run(), record.tag());
  if (rule != nullptr && rule->severity == Incident::SEVERITY_UNSPECIFIED) return nullptr;
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const bool goes_on = finding.occurrences() > 1;
  Incident* incident = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_SPIKE),
      [&](const Incident& other) {
        if (!IsOfAWatch(other)) return false;
        if (goes_on) return HasWatch(other, stream.stream_id(), finding.watch());
        return other.step() == record.step() && !Contains(other.ranks(), stream.rank());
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
  index_->AddWatch(*incident, stream.stream_id(), finding.watch());
  AddRank(*incident, stream.rank());
  Incident::Tensor tensor;
  tensor.set_name(record.tag());
  tensor.set_step(record.step());
  tensor.mutable_counts()->set_size(1);
  tensor.set_value(finding.spike().value());
  tensor.set_complaint(absl::StrFormat("a jump from about %.4g", finding.spike().usual()));
  if (goes_on && !is_new) {
    incident->set_followed_count(incident->followed_count() + 1);
    *tensor.mutable_watched() = finding.watched();
    if (incident->followed_size() < kLaterSpikesListed)
      *incident->add_followed() = WithOrigin(std::move(tensor), stream, seen);
  } else if (is_new || finding.watched().phase() < incident->watched_spike().phase()) {
    // The ranks share their gradients, so the one whose loss rose has the batch that matters.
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
  const uint32_t watch = record.finding().watch();
  const List list = watch == 0 ? List::WithMember(id) : List::WithWatch(stream.job_id(), watch);
  const auto is_own_spike = [&](const Incident& incident) {
    return incident.reason() == Incident::REASON_SPIKE && IsOfAWatch(incident) &&
           HasWatch(incident, id, watch);
  };
  if (Incident* spike = skips.for_spikes() > 0 ? index_->Latest(list, is_own_spike) : nullptr)
    AddSkips(*spike, id, record.sequence(), skips.for_spikes());
  for (Incident* incident : index_->All(list)) {
    if (incident->state() != Incident::STATE_FIRING || !HasWatch(*incident, id, watch)) continue;
    if (incident->reason() == Incident::REASON_STALLED) {
      AddSkips(*incident, id, record.sequence(), TotalOf(skips));
    } else if (IsNonfinite(*incident) && incident->diverged() && skips.for_damage() > 0) {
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
