#include "summaryd/alerts/tensor_incidents.h"

#include <algorithm>

#include "runtime/findings/tracker.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

// An incident waits for this many tags of a stream to recover. It only counts the others.
constexpr int kMaxBadTags = 1000;
// A tensor goes bad along with a recent incident or with none, so a search can stop this far back.
constexpr size_t kJoinDepth = 32;

Episode EpisodeOf(const v1::Finding& finding) {
  const v1::Streak& streak =
      finding.streaks().empty() ? v1::Streak::default_instance() : *finding.streaks().rbegin();
  return {.restarted = finding.restarted(),
          .occurrences = finding.occurrences(),
          .streak = streak.length(),
          .streak_order = streak.start_order()};
}

bool HasRecoveredTags(const Incident& incident, uint64_t stream_id) {
  const Incident::Member* member = MemberOf(incident, stream_id);
  return member != nullptr && !member->recovered_tags().empty();
}

// Whether an incident that holds the tensor began before the tensor's present streak. A tag that
// is always logged at one step has no `finite_after_order`, and one that has gone back to an
// earlier step need not have been finite since.
bool BeganBeforeStreak(const Incident& holder, const Incident::Tensor& tensor,
                       const Episode& episode) {
  const uint64_t began = MemberOf(holder, tensor.stream_id())->began_order();
  const uint64_t finite_after = tensor.timing().finite_after_order();
  return finite_after != 0 && tensor.step() >= holder.step() ? began <= finite_after
                                                             : began < episode.streak_order;
}

}  // namespace

Incident* TensorIncidents::OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                                      const Verdict& verdict) {
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const bool excused = finding.inf_from_start();
  const uint64_t key = KeyOf(record);
  Incident::Tensor tensor = TensorOf(stream, record, verdict.streak);
  const Episode episode = EpisodeOf(finding);
  const bool leaves = Supersede(Incident::REASON_NONFINITE, key, tensor, episode);
  if (verdict.ignored()) return nullptr;
  Incident* holder = leaves ? nullptr : HolderOf(stream, Incident::REASON_NONFINITE, key);
  Incident* incident = IncidentFor(stream, record, holder, tensor, verdict);
  if (incident == nullptr) {
    incident = RelapseOf(stream, Incident::REASON_NONFINITE, key, seen);
    if (incident != nullptr && incident->severity() != verdict.severity) incident = nullptr;
  }
  if (incident == nullptr) {
    incident =
        &ledger_->Open(stream, Incident::REASON_NONFINITE, record.sequence(), record.step(), seen);
    incident->set_excused(true);
  }
  const auto standing = [&] {
    return std::tuple(incident->state(), incident->excused(), incident->routed_only(),
                      incident->notify_size());
  };
  const auto before = standing();
  bool news = Activate(*incident, tensor, record.step(), seen);
  NoteEpisode(*incident, key, tensor, episode);
  const bool worse = incident->excused() && !excused;
  incident->set_excused(incident->excused() && excused);
  news |= ledger_->ApplyVerdict(*incident, verdict);
  const bool held = HoldsAsBad(*incident, stream.stream_id(), key);
  // Nothing has changed, so no journal entry is needed, and a resend of this finding is harmless.
  if (held && !news && standing() == before) return nullptr;
  Incident::Member& member = index_->EditMember(*incident, stream.stream_id(), record.sequence());
  member.set_exited(false);
  incident->set_reason(Incident::REASON_NONFINITE);
  incident->set_attempt(finding.attempt());
  if (held) {
    // Of several scalars that were Inf from the start, the one that got worse is to blame.
    if (worse) Blame(*incident, record.tag());
  } else if (member.bad_tags_size() < kMaxBadTags || finding.occurrences() <= 1 ||
             IsDivergence(record)) {
    Hold(*incident, key, tensor);
    AddName(*incident, tensor, IsDivergence(record));
    // An excused Inf that arrives late must not take the blame from a real fault.
    if (!excused || incident->excused() || !incident->has_first() ||
        !RanBefore(tensor, incident->first()))
      news |= AddTensor(*incident, std::move(tensor));
  }
  if (IsDivergence(record)) incident->set_diverged(true);
  incident->set_step(incident->first().step());
  return news ? incident : nullptr;
}

Incident* TensorIncidents::OnBreach(const v1::StreamHeader& stream, const Breach& breach,
                                    uint64_t key, uint64_t sequence, double seen, OnIncident note) {
  if (breach.verdict.ignored()) return nullptr;
  Incident::Tensor tensor = WithOrigin(breach.tensor, stream, seen);
  // The daemon numbers these values itself, so only those of one stream are in logging order.
  tensor.set_process(stream.stream_id());
  const bool leaves = Supersede(breach.reason, key, tensor, breach.episode);
  Incident* incident = leaves ? nullptr : HolderOf(stream, breach.reason, key);
  const bool held = incident != nullptr;
  if (incident == nullptr) {
    incident = IncidentAlong(stream, key, tensor, [&](const Incident& other) {
      return other.reason() == breach.reason && !other.has_skip_share() &&
             other.rule() == breach.verdict.rule && ledger_->Concerns(other, stream);
    });
  }
  if (incident == nullptr) incident = RelapseOf(stream, breach.reason, key, seen);
  if (incident == nullptr)
    incident = &ledger_->Open(stream, breach.reason, sequence, tensor.step(), seen);
  note(*incident);
  bool news = Activate(*incident, tensor, tensor.step(), seen);
  NoteEpisode(*incident, key, tensor, breach.episode);
  news |= ledger_->ApplyVerdict(*incident, breach.verdict);
  if (!held) {
    Hold(*incident, key, tensor);
    AddName(*incident, tensor, IsLossTag(tensor.name()));
    news |= AddTensor(*incident, std::move(tensor));
  }
  incident->set_step(incident->first().step());
  return news ? incident : nullptr;
}

Incident* TensorIncidents::Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                   double unix_seconds, OnIncident note) {
  Incident* news = nullptr;
  while (Incident* incident = HolderOf(stream, reason, key)) {
    note(*incident);
    Incident::Member& member = index_->EditMember(*incident, stream.stream_id());
    member.mutable_bad_tags()->erase(std::ranges::find(member.bad_tags(), key));
    if (member.recovered_tags_size() < kMaxBadTags && !Contains(member.recovered_tags(), key)) {
      member.add_recovered_tags(key);
    }
    // A stream of the same process that has exited was an earlier writer, or lost its spool. This
    // stream has taken over its tags.
    const bool healthy =
        std::ranges::all_of(incident->members(), [&](const Incident::Member& other) {
          return other.bad_tags().empty() ||
                 (other.exited() && &other != &member && other.process() == member.process());
        });
    if (healthy && !incident->has_exit() && incident->state() != Incident::STATE_RESOLVED) {
      MarkResolved(*incident, unix_seconds);
      if (news == nullptr) news = incident;
    }
  }
  return news;
}

Incident* TensorIncidents::HolderOf(const v1::StreamHeader& stream, Reason reason,
                                    uint64_t key) const {
  return index_->Latest(List::WithTensor(stream.stream_id(), key), [&](const Incident& incident) {
    return incident.reason() == reason && HoldsAsBad(incident, stream.stream_id(), key);
  });
}

bool TensorIncidents::HoldsBreachOf(const v1::StreamHeader& stream) const {
  return index_->Latest(List::WithMember(stream.stream_id()), [&](const Incident& incident) {
    return incident.first().has_value() &&
           !MemberOf(incident, stream.stream_id())->bad_tags().empty();
  }) != nullptr;
}

bool TensorIncidents::Supersede(Reason reason, uint64_t key, const Incident::Tensor& tensor,
                                const Episode& episode) {
  if (!episode.restarted) return false;
  bool leaves = false;
  for (Incident* earlier : index_->All(List::WithTensor(tensor.stream_id(), key))) {
    if (earlier->reason() != reason) continue;
    if (HoldsAsBad(*earlier, tensor.stream_id(), key)) {
      leaves = earlier->severity() >= Incident::SEVERITY_WARNING &&
               BeganBeforeStreak(*earlier, tensor, episode);
      if (!leaves) continue;
    }
    if (!earlier->superseded()) index_->Edit(*earlier).set_superseded(true);
  }
  return leaves;
}

void TensorIncidents::NoteEpisode(Incident& incident, uint64_t key, const Incident::Tensor& tensor,
                                  const Episode& episode) {
  const Incident::Tensor& first = incident.has_first() ? incident.first() : tensor;
  if (episode.streak == 0 || first.stream_id() != tensor.stream_id() ||
      first.name() != tensor.name()) {
    return;
  }
  const auto of_earlier_flaps = [&](const Incident* other) {
    return other != &incident && other->reason() == incident.reason() && !other->superseded();
  };
  const uint64_t recoveries =
      incident.relapses() +
      std::ranges::count_if(index_->All(List::WithTensor(tensor.stream_id(), key)),
                            of_earlier_flaps);
  const bool has_come_back = recoveries >= kRecoveriesBeforeFlapping && episode.streak < kMaxStreak;
  const bool flapping = has_come_back || 2 * episode.streak <= episode.occurrences;
  if (flapping != incident.flapping()) index_->Edit(incident).set_flapping(flapping);
}

Incident* TensorIncidents::IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                                       Incident* holder, const Incident::Tensor& tensor,
                                       const Verdict& verdict) const {
  const v1::Finding& finding = record.finding();
  if (verdict.severity == Incident::SEVERITY_INFO) {
    // A harmless value never joins an incident with damage, which it would keep from resolving.
    if (holder != nullptr) return holder;
    const auto is_twin = [&](const Incident& incident) {
      return IsNonfinite(incident) && incident.severity() == Incident::SEVERITY_INFO &&
             incident.rule() == verdict.rule && incident.attempt() == finding.attempt();
    };
    return ledger_->LatestOpen(List::OfJob(stream.job_id()), stream, is_twin, kJoinDepth);
  }
  if (holder != nullptr && holder->severity() == Incident::SEVERITY_INFO) holder = nullptr;
  if (holder != nullptr && (CanExplain(*holder, verdict.severity) || finding.inf_from_start()))
    return holder;
  // Each copy of a spoiled model gets a watch from `summaryd run`, and so seems a new attempt.
  const bool may_be_a_copy = finding.watched().by_flags() &&
                             finding.watched().fault() == v1::Watched::FAULT_BAD_FROM_START;
  const auto of_this_attempt = [&](const Incident& other) {
    const auto has_its_name = [&](const Incident::Tensor& one) {
      return one.name() == tensor.name();
    };
    return other.attempt() == finding.attempt() || !other.has_first() ||
           (may_be_a_copy &&
            (has_its_name(other.first()) || std::ranges::any_of(other.followed(), has_its_name)));
  };
  Incident* cause = IncidentAlong(stream, KeyOf(record), tensor, [&](const Incident& other) {
    return of_this_attempt(other) && CanExplain(other, verdict.severity);
  });
  if (cause != nullptr || holder != nullptr) return cause != nullptr ? cause : holder;
  // A best_loss that starts at Inf causes nothing. A loss that starts at Inf has other bad tensors
  // within a step, and those join it.
  return IncidentAlong(stream, KeyOf(record), tensor, [&](const Incident& other) {
    // A script may log an evaluation's results by its epoch.
    const bool is_result = other.first().watched().evaluating() && !finding.has_watched();
    return of_this_attempt(other) && IsNonfinite(other) &&
           other.severity() >= Incident::SEVERITY_WARNING &&
           ((finding.inf_from_start() && other.excused()) || is_result ||
            AreNeighbours(record.step(), other.step()));
  });
}

Incident* TensorIncidents::IncidentAlong(const v1::StreamHeader& stream, uint64_t key,
                                         const Incident::Tensor& tensor, Predicate can_take) const {
  const auto fits = [&](const Incident& incident) {
    const bool is_past = incident.superseded() && (HasRecoveredTags(incident, stream.stream_id()) ||
                                                   HoldsAsBad(incident, stream.stream_id(), key));
    return !is_past && can_take(incident) && WentBadAlong(incident, tensor);
  };
  if (Incident* found = IncidentLeftBehind(stream, tensor, fits)) return found;
  // The incident of an earlier writer of this process goes on, although that writer has ended.
  const auto goes_on_and_fits = [&](const Incident& incident) {
    return incident.state() != Incident::STATE_RESOLVED && fits(incident) &&
           (ledger_->Concerns(incident, stream) ||
            std::ranges::count(incident.members(), tensor.process(), &Incident::Member::process) >
                0);
  };
  // A rank may be far behind the others, so the tensor's own watch and series are searched first.
  for (const List& list : {List::WithWatch(stream.job_id(), tensor.watch()),
                           List::WithSeries(stream.job_id(), SeriesOf(tensor))}) {
    if (Incident* found = index_->Latest(list, goes_on_and_fits, kJoinDepth)) return found;
  }
  return ledger_->LatestOpen(List::OfJob(stream.job_id()), stream, fits, kJoinDepth);
}

Incident* TensorIncidents::IncidentLeftBehind(const v1::StreamHeader& stream,
                                              const Incident::Tensor& tensor,
                                              Predicate fits) const {
  const auto is_left_behind = [&](const Incident& incident) {
    if (incident.state() != Incident::STATE_RESOLVED)
      return incident.superseded() && !incident.flapping();
    return tensor.seen_unix_seconds() < incident.resolved_unix_seconds() + kClockErrorSeconds &&
           AreNeighbours(tensor.step(), incident.step());
  };
  const auto all = index_->All(List::WithSeries(stream.job_id(), SeriesOf(tensor)));
  Incident* earliest = nullptr;
  for (Incident* incident : all.last(std::min(all.size(), kJoinDepth))) {
    if (earliest != nullptr && earliest->opened_unix_seconds() <= incident->opened_unix_seconds())
      continue;
    if (incident->rank() != stream.rank() && is_left_behind(*incident) &&
        !HasRecoveredTags(*incident, stream.stream_id()) && ledger_->Concerns(*incident, stream) &&
        fits(*incident)) {
      earliest = incident;
    }
  }
  return earliest;
}

Incident* TensorIncidents::RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                     double unix_seconds) const {
  return index_->Latest(List::WithTensor(stream.stream_id(), key), [&](const Incident& incident) {
    return incident.reason() == reason && !incident.superseded() &&
           CanRelapse(incident, unix_seconds);
  });
}

void TensorIncidents::Hold(Incident& incident, uint64_t key, const Incident::Tensor& tensor) {
  Incident::Member& member = index_->EditMember(incident, tensor.stream_id());
  if (member.bad_tags_size() < kMaxBadTags) member.add_bad_tags(key);
  member.set_process(tensor.process());
  if (member.began_order() == 0) member.set_began_order(tensor.timing().order());
  AddRank(incident, tensor.rank());
  index_->AddWatch(incident, tensor.stream_id(), tensor.watch());
  index_->AddTo(List::WithTensor(tensor.stream_id(), key), incident);
  index_->AddTo(List::WithSeries(incident.job_id(), SeriesOf(tensor)), incident);
}

bool TensorIncidents::Activate(Incident& incident, const Incident::Tensor& tensor, int64_t step,
                               double unix_seconds) {
  if (!MarkActive(incident, step, unix_seconds)) return false;
  *incident.mutable_relapse() = tensor;
  for (const Incident::Member& member : incident.members())
    index_->EditMember(incident, member.stream_id()).clear_began_order();
  index_->AddTo(List::OfJob(incident.job_id()), incident);  // Move it to the end of the job's list.
  return true;
}

}  // namespace summaryd
