#include "summaryd/alerts/incident_book.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

// An incident waits for this many tags of a stream to recover. It only counts the others.
constexpr int kMaxBadTags = 1000;
constexpr int kMaxAnnouncements = 100;
// A tensor goes bad along with a recent incident or with none, so a search can stop this far back.
constexpr size_t kJoinDepth = 32;

}  // namespace

const Incident* IncidentBook::Connect(const v1::StreamHeader& stream, double unix_seconds) {
  const uint64_t id = stream.stream_id();
  live_[id] = stream;
  const Incident* resolved = nullptr;
  for (Incident* incident : index_.All(List::WithMember(id))) {
    const Incident::Member& member = *MemberOf(*incident, id);
    if (member.lost()) {
      index_.EditMember(*incident, id).clear_lost();
      if (incident->state() == Incident::STATE_ENDED) incident->set_state(Incident::STATE_FIRING);
    }
    if (!member.silent()) continue;
    index_.EditMember(*incident, id).clear_silent();
    if (std::ranges::any_of(incident->members(), &Incident::Member::silent)) continue;
    MarkResolved(*incident, unix_seconds);
    resolved = incident;
  }
  return resolved;
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const v1::Record& record,
                                       Rules rules) {
  const bool replayed = index_.IsApplied(stream.stream_id(), record.sequence());
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const auto note_recovery = [&](Incident& incident) {
    index_.EditMember(incident, stream.stream_id(), record.sequence());
    if (IsDivergence(record)) incident.clear_diverged();
  };
  const bool stalled = finding.harm() == v1::Finding::HARM_STALLED;
  const Reason stall =
      finding.without_scaler() ? Incident::REASON_STALLED : Incident::REASON_SCALER;
  const Reason reason = stalled ? stall : Incident::REASON_NONFINITE;
  Incident* news = nullptr;
  if (replayed) {
    news = AnnouncedAt(stream, record.sequence());
  } else if (finding.recovered()) {
    news = Recover(stream, reason, KeyOf(record), seen, note_recovery);
  } else if (stalled) {
    news = OnStall(stream, record, reason, rules);
  } else if (finding.has_unchecked()) {
    news = OnUnchecked(stream, record, rules);
  } else if (finding.has_spike()) {
    news = OnWatchedSpike(stream, record, rules);
  } else if (finding.has_skips()) {
    CountSkips(stream, record);
  } else if (record.has_finding()) {
    const Verdict verdict = GradeFinding(rules, stream.run(), record);
    const Incident* holder = HolderOf(stream, reason, KeyOf(record));
    const bool over = finding.receded() && verdict.severity < Incident::SEVERITY_WARNING &&
                      holder != nullptr && holder->severity() > verdict.severity;
    news = over ? Recover(stream, reason, KeyOf(record), seen, note_recovery)
                : OnBadValue(stream, record, verdict);
  } else if (record.exit().kind() != v1::Exit::KIND_NORMAL) {
    news = OnFailure(stream, record, rules);
  }
  if (!replayed) Announce(news, stream, record.sequence());
  if (record.has_exit()) End(stream, record.sequence());
  return {.incident = news, .replayed = replayed};
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const Breach& breach,
                                       uint64_t sequence, double unix_seconds) {
  const uint64_t position = (sequence != 0 ? sequence : SequenceAt(unix_seconds)) |
                            (static_cast<uint64_t>(breach.reason) << 56U);
  if (sequence != 0 && index_.IsDataApplied(stream.stream_id(), breach.reason, sequence)) {
    return {.incident = AnnouncedAt(stream, position), .replayed = true};
  }
  const auto note = [&](Incident& incident) {
    index_.NoteDataApplied(incident, stream.stream_id(), sequence);
  };
  // The user may have given the record any time, even one before the stream began.
  const double seen = std::max(unix_seconds, stream.started_unix_seconds());
  const uint64_t key = StableHash(breach.tensor.name());
  Incident* news = breach.recovered ? Recover(stream, breach.reason, key, seen, note)
                                    : OnBreach(stream, breach, key, position, seen, note);
  if (news != nullptr && breach.reason == Incident::REASON_SPIKE) ShareSpikeEvidence(stream);
  return {.incident = Announce(news, stream, position)};
}

Incident* IncidentBook::OnBreach(const v1::StreamHeader& stream, const Breach& breach, uint64_t key,
                                 uint64_t sequence, double seen, OnIncident note) {
  if (breach.verdict.ignored()) return nullptr;
  Incident::Tensor tensor = WithOrigin(breach.tensor, stream, seen);
  // The daemon numbers these values itself, so only those of one stream are in logging order.
  tensor.set_process(stream.stream_id());
  Incident* incident = HolderOf(stream, breach.reason, key);
  const bool held = incident != nullptr;
  if (incident == nullptr) {
    incident = IncidentAlong(stream, tensor, [&](const Incident& other) {
      return other.reason() == breach.reason && other.rule() == breach.verdict.rule &&
             Concerns(other, stream);
    });
  }
  if (incident == nullptr) incident = RelapseOf(stream, breach.reason, key, seen);
  if (incident == nullptr) incident = &Open(stream, breach.reason, sequence, tensor.step(), seen);
  note(*incident);
  bool news = Activate(*incident, tensor, tensor.step(), seen);
  news |= ApplyVerdict(*incident, breach.verdict);
  if (!held) {
    Hold(*incident, key, tensor);
    AddName(*incident, tensor, IsLossTag(tensor.name()));
    news |= AddTensor(*incident, std::move(tensor));
  }
  incident->set_step(incident->first().step());
  return news ? incident : nullptr;
}

Incident* IncidentBook::IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                                    const Incident::Tensor& tensor, const Verdict& verdict) const {
  const v1::Finding& finding = record.finding();
  Incident* holder = HolderOf(stream, Incident::REASON_NONFINITE, KeyOf(record));
  if (verdict.severity == Incident::SEVERITY_INFO) {
    // A harmless value never joins an incident with damage, which it would keep from resolving.
    if (holder != nullptr) return holder;
    const auto is_twin = [&](const Incident& incident) {
      return IsNonfinite(incident) && incident.severity() == Incident::SEVERITY_INFO &&
             incident.rule() == verdict.rule && incident.attempt() == finding.attempt();
    };
    return LatestOpen(List::OfJob(stream.job_id()), stream, is_twin, kJoinDepth);
  }
  if (holder != nullptr && holder->severity() == Incident::SEVERITY_INFO) holder = nullptr;
  if (holder != nullptr && (CanExplain(*holder, verdict.severity) || finding.inf_from_start()))
    return holder;
  const auto of_this_attempt = [&](const Incident& other) {
    return other.attempt() == finding.attempt() || !other.has_first();
  };
  Incident* cause = IncidentAlong(stream, tensor, [&](const Incident& other) {
    return of_this_attempt(other) && CanExplain(other, verdict.severity);
  });
  if (cause != nullptr || holder != nullptr) return cause != nullptr ? cause : holder;
  // A best_loss that starts at Inf causes nothing. A loss that starts at Inf has other bad tensors
  // within a step, and those join it.
  return IncidentAlong(stream, tensor, [&](const Incident& other) {
    return of_this_attempt(other) && IsNonfinite(other) &&
           other.severity() >= Incident::SEVERITY_WARNING &&
           ((finding.inf_from_start() && other.excused()) ||
            AreNeighbours(record.step(), other.step()));
  });
}

Incident* IncidentBook::OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                                   const Verdict& verdict) {
  if (verdict.ignored()) return nullptr;
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const bool excused = finding.inf_from_start();
  const uint64_t key = KeyOf(record);
  Incident::Tensor tensor = TensorOf(stream, record, verdict.streak);
  Incident* incident = IncidentFor(stream, record, tensor, verdict);
  if (incident == nullptr) {
    incident = RelapseOf(stream, Incident::REASON_NONFINITE, key, seen);
    if (incident != nullptr && incident->severity() != verdict.severity) incident = nullptr;
  }
  if (incident == nullptr) {
    incident = &Open(stream, Incident::REASON_NONFINITE, record.sequence(), record.step(), seen);
    incident->set_excused(true);
  }
  const auto standing = [&] {
    return std::tuple(incident->state(), incident->excused(), incident->routed_only(),
                      incident->notify_size());
  };
  const auto before = standing();
  bool news = Activate(*incident, tensor, record.step(), seen);
  const bool worse = incident->excused() && !excused;
  incident->set_excused(incident->excused() && excused);
  news |= ApplyVerdict(*incident, verdict);
  const bool held = HoldsAsBad(*incident, stream.stream_id(), key);
  // Nothing has changed, so no journal entry is needed, and a resend of this finding is harmless.
  if (held && !news && standing() == before) return nullptr;
  Incident::Member& member = index_.EditMember(*incident, stream.stream_id(), record.sequence());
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

void IncidentBook::Hold(Incident& incident, uint64_t key, const Incident::Tensor& tensor) {
  Incident::Member& member = index_.EditMember(incident, tensor.stream_id());
  if (member.bad_tags_size() < kMaxBadTags) member.add_bad_tags(key);
  member.set_process(tensor.process());
  if (member.began_order() == 0) member.set_began_order(tensor.timing().order());
  AddRank(incident, tensor.rank());
  index_.AddTo(List::WithTensor(tensor.stream_id(), key), incident);
  index_.AddTo(List::WithSeries(incident.job_id(), SeriesOf(tensor)), incident);
}

bool IncidentBook::Activate(Incident& incident, const Incident::Tensor& tensor, int64_t step,
                            double unix_seconds) {
  if (!MarkActive(incident, step, unix_seconds)) return false;
  *incident.mutable_relapse() = tensor;
  for (const Incident::Member& member : incident.members())
    index_.EditMember(incident, member.stream_id()).clear_began_order();
  index_.AddTo(List::OfJob(incident.job_id()), incident);  // Move it to the end of the job's list.
  return true;
}

bool IncidentBook::ApplyVerdict(Incident& incident, const Verdict& verdict) {
  const bool escalated = Escalate(incident, verdict);
  if (escalated && !incident.stop_rule().empty())
    index_.AddTo(List::WithStop(incident.job_id()), incident);
  return escalated;
}

Incident* IncidentBook::Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                double unix_seconds, OnIncident note) {
  Incident* news = nullptr;
  while (Incident* incident = HolderOf(stream, reason, key)) {
    note(*incident);
    Incident::Member& member = index_.EditMember(*incident, stream.stream_id());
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

void IncidentBook::Release(uint64_t job_id) {
  historic_jobs_.erase(job_id);
  for (Incident* incident : index_.All(List::OfJob(job_id))) {
    if (incident->historic() && incident->state() == Incident::STATE_FIRING)
      index_.Edit(*incident).clear_historic();
  }
}

const Incident* IncidentBook::StopFor(const v1::StreamHeader& stream) const {
  return LatestOpen(List::WithStop(stream.job_id()), stream, [](const Incident& incident) {
    return incident.state() == Incident::STATE_FIRING;
  });
}

bool IncidentBook::IsLive(const Incident& incident) const {
  return std::ranges::any_of(live_,
                             [&](const auto& live) { return Concerns(incident, live.second); });
}

bool IncidentBook::HoldsBreachOf(const v1::StreamHeader& stream) const {
  return index_.Latest(List::WithMember(stream.stream_id()), [&](const Incident& incident) {
    return incident.first().has_value() &&
           !MemberOf(incident, stream.stream_id())->bad_tags().empty();
  }) != nullptr;
}

Incident* IncidentBook::HolderOf(const v1::StreamHeader& stream, Reason reason,
                                 uint64_t key) const {
  return index_.Latest(List::WithTensor(stream.stream_id(), key), [&](const Incident& incident) {
    return incident.reason() == reason && HoldsAsBad(incident, stream.stream_id(), key);
  });
}

Incident* IncidentBook::RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                  double unix_seconds) const {
  return index_.Latest(List::WithTensor(stream.stream_id(), key), [&](const Incident& incident) {
    return incident.reason() == reason && CanRelapse(incident, unix_seconds);
  });
}

Incident* IncidentBook::Announce(Incident* news, const v1::StreamHeader& stream,
                                 uint64_t position) {
  if (news == nullptr) return nullptr;
  Incident::Member& member = index_.EditMember(*news, stream.stream_id());
  if (member.announced_sequences_size() < kMaxAnnouncements) {
    member.add_announced_sequences(position);
    index_.AddTo(List::AnnouncedBy(stream.stream_id(), position), *news);
  }
  return news;
}

Incident* IncidentBook::AnnouncedAt(const v1::StreamHeader& stream, uint64_t position) const {
  const auto found = index_.All(List::AnnouncedBy(stream.stream_id(), position));
  return found.empty() ? nullptr : found.back();
}

Incident* IncidentBook::LatestOpen(const List& list, const v1::StreamHeader& stream,
                                   Predicate matches, size_t depth) const {
  return index_.Latest(
      list,
      [&](const Incident& incident) {
        return incident.state() != Incident::STATE_RESOLVED && matches(incident) &&
               Concerns(incident, stream);
      },
      depth);
}

Incident* IncidentBook::IncidentAlong(const v1::StreamHeader& stream,
                                      const Incident::Tensor& tensor, Predicate can_take) const {
  const auto fits = [&](const Incident& incident) {
    return can_take(incident) && WentBadAlong(incident, tensor);
  };
  // A rank may be far behind the others, so the tensor's own series is searched first. There the
  // incident of an earlier writer of this process goes on, although that writer has ended.
  Incident* found = index_.Latest(
      List::WithSeries(stream.job_id(), SeriesOf(tensor)),
      [&](const Incident& incident) {
        return incident.state() != Incident::STATE_RESOLVED && fits(incident) &&
               (Concerns(incident, stream) ||
                std::ranges::count(incident.members(), tensor.process(),
                                   &Incident::Member::process) > 0);
      },
      kJoinDepth);
  return found != nullptr ? found
                          : LatestOpen(List::OfJob(stream.job_id()), stream, fits, kJoinDepth);
}

// A job's id can outlast its processes, as when a launcher reuses its port. So the stream must also
// have overlapped with the trouble.
bool IncidentBook::Concerns(const Incident& incident, const v1::StreamHeader& stream) const {
  return incident.job_id() == stream.job_id() &&
         (stream.started_unix_seconds() <= incident.updated_unix_seconds() ||
          std::ranges::any_of(incident.members(), [&](const Incident::Member& member) {
            return live_.contains(member.stream_id());
          }));
}

Incident& IncidentBook::Open(const v1::StreamHeader& stream, Reason reason, uint64_t sequence,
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
  incident.set_historic(historic_jobs_.contains(stream.job_id()));
  incident.set_opened_unix_seconds(unix_seconds);
  incident.set_updated_unix_seconds(unix_seconds);
  return index_.Add(std::move(incident));
}

}  // namespace summaryd
