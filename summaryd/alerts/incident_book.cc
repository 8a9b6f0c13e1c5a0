#include "summaryd/alerts/incident_book.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "runtime/base/checksum.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxBadTags = 1000;  // For each stream. More are counted, but not waited for.

bool IsEnding(const Incident& incident) {
  return incident.reason() == Incident::REASON_FAILED || incident.reason() == Incident::REASON_DIED;
}

bool IsNonfinite(const Incident& incident) {
  return incident.reason() == Incident::REASON_NONFINITE;
}

// Whether trouble of that severity may be put down to this incident.
bool CanExplain(const Incident& incident, Severity severity) {
  if (incident.severity() < Incident::SEVERITY_WARNING) return false;
  return IsEnding(incident) ||
         (IsNonfinite(incident) && !incident.excused() && incident.severity() >= severity);
}

uint64_t Distance(int64_t a, int64_t b) {
  return static_cast<uint64_t>(std::max(a, b)) - static_cast<uint64_t>(std::min(a, b));
}

// Whether the tag stayed finite for long after the incident last spread.
bool HasOwnCause(const v1::Record& record, const Incident& incident) {
  constexpr uint64_t kLong = IncidentBook::kSeparateCause;
  const v1::Finding& finding = record.finding();
  if (Distance(record.step(), incident.step()) < kLong) return false;
  if (finding.finite_steps_since_onset() >= kLong) return true;
  // The writer measures from the last onset of any tag, which a rule may have ignored.
  const Incident::Tensor& latest = LatestTensor(incident);
  return incident.has_first() && !finding.recent().empty() &&
         finding.finite_unix_seconds() > latest.seen_unix_seconds() &&
         finding.recent().rbegin()->step() > latest.step() &&
         Distance(finding.recent().rbegin()->step(), latest.step()) >= kLong;
}

Incident::Tensor TensorOf(const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  Incident::Tensor tensor;
  tensor.set_name(record.tag());
  tensor.set_step(record.step());
  *tensor.mutable_counts() = finding.counts();
  *tensor.mutable_recent() = finding.recent();
  if (finding.has_watched()) *tensor.mutable_watched() = finding.watched();
  tensor.set_backdated(finding.has_watched());
  return tensor;
}

// Where no record opens an incident, the time stands in for a sequence number.
uint64_t SequenceAt(double unix_seconds) {
  return static_cast<uint64_t>(std::clamp(unix_seconds, 0.0, 1e10) * 1e6);
}

}  // namespace

const Incident* IncidentBook::Connect(const v1::StreamHeader& stream, double unix_seconds) {
  live_[stream.stream_id()] = stream;
  Incident* lost = LatestWith(
      stream, [](const Incident&, const Incident::Member& member) { return member.silent(); });
  if (lost == nullptr) return nullptr;
  Touch(*lost, stream.stream_id()).set_silent(false);
  if (std::ranges::any_of(lost->members(), &Incident::Member::silent)) return nullptr;
  MarkResolved(*lost, unix_seconds);
  return lost;
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const v1::Record& record,
                                       Rules rules) {
  const bool replayed = LatestWith(stream, [&](const Incident&, const Incident::Member& member) {
                          return member.applied_sequence() >= record.sequence();
                        }) != nullptr;
  Incident* news = nullptr;
  const auto note = [&](Incident& incident) {
    Touch(incident, stream.stream_id(), record.sequence());
  };
  const bool stalled = record.finding().harm() == v1::Finding::HARM_STALLED;
  if (replayed) {
    news = AnnouncedAt(stream, record.sequence());
  } else if (record.finding().recovered()) {
    news = Recover(stream, stalled ? Incident::REASON_SCALER : Incident::REASON_NONFINITE,
                   KeyOf(record), record.wall_time_unix_seconds(), note);
  } else if (stalled) {
    const Breach breach = {
        .reason = Incident::REASON_SCALER,
        .recovered = false,
        .verdict = VerdictOf(FindRule(rules, Incident::REASON_SCALER, stream.run()),
                             Incident::SEVERITY_CRITICAL),
        .tensor = TensorOf(record)};
    news = OnBreach(stream, breach, KeyOf(record), record.sequence(),
                    record.wall_time_unix_seconds(), note);
  } else if (record.has_finding()) {
    const Verdict verdict = GradeFinding(rules, stream.run(), record);
    const Incident* holder = HolderOf(stream, Incident::REASON_NONFINITE, KeyOf(record));
    const bool over = record.finding().receded() && verdict.severity < Incident::SEVERITY_WARNING &&
                      holder != nullptr && holder->severity() > verdict.severity;
    news = over ? Recover(stream, Incident::REASON_NONFINITE, KeyOf(record),
                          record.wall_time_unix_seconds(), note)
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
  if (sequence != 0 && LatestWith(stream, [&](const Incident& incident, const auto& member) {
                         return incident.reason() == breach.reason &&
                                member.applied_data_sequence() >= sequence;
                       }) != nullptr) {
    return {.incident = AnnouncedAt(stream, position), .replayed = true};
  }
  const auto note = [&](Incident& incident) {
    Incident::Member& member = Touch(incident, stream.stream_id());
    member.set_applied_data_sequence(std::max(member.applied_data_sequence(), sequence));
  };
  // The caller may have chosen the time.
  const double seen = std::max(unix_seconds, stream.started_unix_seconds());
  const uint64_t key = StableHash(breach.tensor.name());
  Incident* news = breach.recovered ? Recover(stream, breach.reason, key, seen, note)
                                    : OnBreach(stream, breach, key, position, seen, note);
  return {.incident = Announce(news, stream, position)};
}

Incident* IncidentBook::OnBreach(const v1::StreamHeader& stream, const Breach& breach, uint64_t key,
                                 uint64_t position, double seen,
                                 absl::FunctionRef<void(Incident&)> note) {
  if (breach.verdict.ignored()) return nullptr;
  Incident* incident = HolderOf(stream, breach.reason, key);
  if (incident == nullptr) {
    incident = LatestOf(stream, [&](const Incident& other) {
      return other.reason() == breach.reason && other.rule() == breach.verdict.rule &&
             Distance(other.step(), breach.tensor.step()) < kSeparateCause;
    });
  }
  if (incident == nullptr) incident = RelapseOf(stream, breach.reason, key, seen);
  if (incident == nullptr) {
    const uint64_t sequence = position;  // It stands in for one, in the incident's id.
    incident = &Open(stream, sequence, breach.tensor.step(), seen);
  }
  note(*incident);
  incident->set_reason(breach.reason);
  bool news = MarkActive(*incident, breach.tensor.step(), seen);
  news |= Escalate(*incident, breach.verdict);
  if (!HoldsAsBad(*incident, stream.stream_id(), key)) {
    news |= AddTensor(*incident, Hold(*incident, stream, key, breach.tensor, seen));
  }
  incident->set_step(incident->first().step());
  return news ? incident : nullptr;
}

Incident* IncidentBook::IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                                    const Verdict& verdict) {
  const v1::Finding& finding = record.finding();
  Incident* holder = HolderOf(stream, Incident::REASON_NONFINITE, KeyOf(record));
  if (verdict.severity == Incident::SEVERITY_INFO) {
    // What does no damage neither takes the blame for anything, nor keeps it from resolving.
    if (holder != nullptr) return holder;
    return LatestOf(stream, [&](const Incident& incident) {
      return IsNonfinite(incident) && incident.severity() == Incident::SEVERITY_INFO &&
             incident.rule() == verdict.rule;
    });
  }
  if (holder != nullptr && holder->severity() == Incident::SEVERITY_INFO) holder = nullptr;
  const auto explains = [&](const Incident& other) { return CanExplain(other, verdict.severity); };
  if (holder != nullptr && (explains(*holder) || finding.inf_from_start())) return holder;

  Incident* cause = LatestOf(stream, explains);
  if (cause != nullptr && !HasOwnCause(record, *cause)) return cause;
  if (holder != nullptr) return holder;
  // A best_loss that starts at Inf causes nothing, but a loss that does is followed at once.
  return LatestOf(stream, [&](const Incident& incident) {
    return IsNonfinite(incident) && incident.severity() >= Incident::SEVERITY_WARNING &&
           ((finding.inf_from_start() && incident.excused()) ||
            Distance(record.step(), incident.step()) <= 1);
  });
}

Incident* IncidentBook::OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                                   const Verdict& verdict) {
  if (verdict.ignored()) return nullptr;
  const v1::Finding& finding = record.finding();
  const double seen = record.wall_time_unix_seconds();
  const bool excused = finding.inf_from_start();
  const uint64_t key = KeyOf(record);
  Incident* incident = IncidentFor(stream, record, verdict);
  if (incident == nullptr) {
    incident = RelapseOf(stream, Incident::REASON_NONFINITE, key, seen);
    if (incident != nullptr && incident->severity() != verdict.severity) incident = nullptr;
  }
  if (incident == nullptr) {
    incident = &Open(stream, record.sequence(), record.step(), seen);
    incident->set_excused(true);
  }
  const auto standing = [&] {
    return std::tuple(incident->state(), incident->excused(), incident->routed_only(),
                      incident->notify_size());
  };
  const auto before = standing();
  bool news = MarkActive(*incident, record.step(), seen);
  const bool worse = incident->excused() && !excused;
  incident->set_excused(incident->excused() && excused);
  news |= Escalate(*incident, verdict);
  const bool held = HoldsAsBad(*incident, stream.stream_id(), key);
  // More of the same is not worth a journal entry, and a replay of it changes nothing.
  if (held && !news && standing() == before) return nullptr;
  Incident::Member& member = Touch(*incident, stream.stream_id(), record.sequence());
  member.set_exited(false);

  if (held) {
    // Of several scalars that were Inf from the start, the one that got worse is to blame.
    if (worse) Blame(*incident, record.tag());
  } else if (member.bad_tags_size() < kMaxBadTags || finding.occurrences() <= 1) {
    Incident::Tensor tensor = TensorOf(record);
    const bool counted =
        verdict.streak.length() > 1 && std::isfinite(verdict.streak.start_unix_seconds());
    if (counted) {
      tensor.set_step(verdict.streak.start_step());
      tensor.set_backdated(true);
    }
    tensor = Hold(*incident, stream, key, std::move(tensor),
                  counted ? verdict.streak.start_unix_seconds() : seen);
    // An excused Inf that arrives late must not take the blame from a real fault.
    if (excused && !incident->excused() && incident->has_first() &&
        RanBefore(tensor, incident->first())) {
      return nullptr;
    }
    news |= AddTensor(*incident, std::move(tensor));
  }
  incident->set_reason(Incident::REASON_NONFINITE);
  incident->set_step(incident->first().step());
  return news ? incident : nullptr;
}

Incident::Tensor IncidentBook::Hold(Incident& incident, const v1::StreamHeader& stream,
                                    uint64_t key, Incident::Tensor tensor, double unix_seconds) {
  Incident::Member& member = Touch(incident, stream.stream_id());
  if (member.bad_tags_size() < kMaxBadTags) member.add_bad_tags(key);
  AddRank(incident, stream.rank());
  tensor.set_rank(stream.rank());
  tensor.set_host(stream.host());
  tensor.set_subrun(stream.subrun());
  tensor.set_seen_unix_seconds(unix_seconds);
  tensor.set_stream_id(stream.stream_id());
  return tensor;
}

Incident* IncidentBook::Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                double unix_seconds, absl::FunctionRef<void(Incident&)> note) {
  Incident* news = nullptr;
  while (Incident* incident = HolderOf(stream, reason, key)) {
    note(*incident);
    Incident::Member& member = Touch(*incident, stream.stream_id());
    member.mutable_bad_tags()->erase(std::ranges::find(member.bad_tags(), key));
    if (member.recovered_tags_size() < kMaxBadTags && !Contains(member.recovered_tags(), key)) {
      member.add_recovered_tags(key);
    }
    const bool healthy =
        std::ranges::all_of(incident->members(),
                            [](const Incident::Member& other) { return other.bad_tags().empty(); });
    if (healthy && !incident->has_exit()) {
      MarkResolved(*incident, unix_seconds);
      if (news == nullptr) news = incident;
    }
  }
  return news;
}

Incident* IncidentBook::OnFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                  Rules rules) {
  const bool failed = record.exit().kind() == v1::Exit::KIND_FAILED;
  const Reason reason = failed ? Incident::REASON_FAILED : Incident::REASON_DIED;
  Verdict verdict = VerdictOf(FindRule(rules, reason, stream.run()),
                              failed ? Incident::SEVERITY_CRITICAL : Incident::SEVERITY_WARNING);
  // A job that was asked to end has not failed anew by ending, however its ranks go.
  const bool stopped = IsStop(record.exit());
  Incident* incident = LatestOf(stream, [&](const Incident& other) {
    return !other.stop_rule().empty() && !IsEnding(other) &&
           (stopped || IsStop(other.exit()) ||
            Distance(record.step(), LatestTensor(other).step()) < 2 * kSeparateCause);
  });
  if (incident != nullptr || stopped) verdict = {};
  const auto is_recent = [&](const Incident& other) {
    return !other.has_first() ||
           Distance(record.step(), LatestTensor(other).step()) < kSeparateCause;
  };
  if (incident == nullptr) {
    incident = LatestOf(stream, [&](const Incident& other) {
      return CanExplain(other, is_recent(other) ? Incident::SEVERITY_WARNING : verdict.severity);
    });
  }
  // A job that went on for long may have ended for another reason, so people hear of that too.
  const bool alarming = incident != nullptr && !incident->has_exit() && !is_recent(*incident) &&
                        verdict.severity >= Incident::SEVERITY_WARNING;
  if (alarming) {
    incident->set_alarms(incident->alarms() + 1);
    if (!verdict.routed_only) incident->clear_routed_only();
  }
  if (incident == nullptr && verdict.ignored()) return nullptr;
  const double seen = record.wall_time_unix_seconds();
  if (incident == nullptr) {
    incident = &Open(stream, record.sequence(), record.step(), seen);
    incident->set_reason(reason);
  }
  Touch(*incident, stream.stream_id(), record.sequence());
  MarkActive(*incident, record.step(), seen);
  // One rank's exception says more than the deaths of the others.
  if (!incident->has_exit() || (failed && incident->exit().kind() != v1::Exit::KIND_FAILED)) {
    *incident->mutable_exit() = record.exit();
    if (IsEnding(*incident)) {
      incident->set_reason(reason);
      incident->set_step(record.step());
      incident->set_rank(stream.rank());
      incident->set_host(stream.host());
    }
  }
  return Escalate(*incident, verdict) || alarming ? incident : nullptr;
}

void IncidentBook::End(const v1::StreamHeader& stream, uint64_t sequence) {
  live_.erase(stream.stream_id());
  for (Incident& incident : incidents_) {
    if (incident.state() != Incident::STATE_FIRING || incident.job_id() != stream.job_id())
      continue;
    const Incident::Member* member = MemberOf(incident, stream.stream_id());
    if (member != nullptr && !member->exited()) {
      Touch(incident, stream.stream_id(), sequence).set_exited(true);
    }
    if (std::ranges::all_of(incident.members(), &Incident::Member::exited) && !IsLive(incident)) {
      Edit(incident).set_state(Incident::STATE_ENDED);
    }
  }
}

const Incident* IncidentBook::Lose(const v1::StreamHeader& stream, int64_t step,
                                   double unix_seconds, Rules rules) {
  const Verdict verdict =
      VerdictOf(FindRule(rules, Incident::REASON_LOST, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored()) return nullptr;
  Incident* incident = Latest([&](const Incident& other) {
    return other.reason() == Incident::REASON_LOST && other.job_id() == stream.job_id() &&
           stream.started_unix_seconds() <= other.opened_unix_seconds() &&
           (other.state() == Incident::STATE_FIRING || CanRelapse(other, unix_seconds));
  });
  if (incident == nullptr) incident = &Open(stream, SequenceAt(unix_seconds), step, unix_seconds);
  incident->set_reason(Incident::REASON_LOST);
  Touch(*incident, stream.stream_id()).set_silent(true);
  const bool relapse = MarkActive(*incident, step, unix_seconds);
  return Escalate(*incident, verdict) || relapse ? incident : nullptr;
}

const Incident* IncidentBook::FallQuiet(const v1::StreamHeader& stream, int64_t step,
                                        double unix_seconds, double quiet_seconds,
                                        const Verdict& verdict) {
  Incident* incident = Latest([&](const Incident& other) {
    return other.reason() == Incident::REASON_QUIET && Concerns(other, stream) &&
           (other.state() == Incident::STATE_FIRING ||
            CanRelapse(other, unix_seconds - quiet_seconds));
  });
  if (incident != nullptr && incident->state() == Incident::STATE_FIRING) return nullptr;
  if (incident == nullptr) incident = &Open(stream, SequenceAt(unix_seconds), step, unix_seconds);
  incident->set_reason(Incident::REASON_QUIET);
  incident->set_step(step);
  incident->set_quiet_seconds(quiet_seconds);
  Touch(*incident, stream.stream_id());
  MarkActive(*incident, step, unix_seconds);
  Escalate(*incident, verdict);
  return incident;
}

const Incident* IncidentBook::Hear(const v1::StreamHeader& stream, double unix_seconds) {
  Incident* quiet = LatestOf(stream, [](const Incident& incident) {
    return incident.reason() == Incident::REASON_QUIET && !incident.has_exit();
  });
  if (quiet != nullptr) MarkResolved(Edit(*quiet), unix_seconds);
  return quiet;
}

void IncidentBook::Release(uint64_t job_id) {
  historic_jobs_.erase(job_id);
  for (Incident& incident : incidents_) {
    if (incident.historic() && incident.job_id() == job_id &&
        incident.state() == Incident::STATE_FIRING)
      Edit(incident).clear_historic();
  }
}

}  // namespace summaryd
