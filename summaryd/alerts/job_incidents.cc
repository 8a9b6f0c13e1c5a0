#include "summaryd/alerts/job_incidents.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

using v1::Incident;

// Failures of one job that are further apart than this get separate incidents.
constexpr double kSameFailureSeconds = 60;
// No record has this position, in either lane.
constexpr uint64_t kFinishPosition = uint64_t{Incident::REASON_FINISHED} << 56U;
// A collective waits for a missing rank for up to 30 minutes.
constexpr double kLongestCollectiveSeconds = 35 * 60;
constexpr size_t kMaxStillFiring = 5;
constexpr int kMaxLastScalars = 10;

bool IsDormant(const Incident& incident) {
  return incident.severity() == Incident::SEVERITY_UNSPECIFIED;
}

bool HasFailure(const Incident& incident) {
  return incident.exit().kind() != v1::Exit::KIND_NORMAL;
}

bool IsBrokenCollective(const v1::Exit& exit) {
  constexpr std::array kSigns = {
      "gloo",           "nccl",    "distbackenderror", "distnetworkerror",
      "diststoreerror", "by peer", "collective",       "coordination service"};
  const std::string text = absl::AsciiStrToLower(exit.type() + " " + exit.message());
  return std::ranges::any_of(kSigns,
                             [&](const char* sign) { return absl::StrContains(text, sign); });
}

struct RankEnd {
  std::string_view host;
  uint32_t rank;
  int64_t step;
  double unix_seconds;
};

// Whether a rank ended with the failure `exit` only because another rank had been preempted.
bool FollowsFrom(const RankEnd& preempted, const RankEnd& failed, const v1::Exit& exit) {
  const double delay = failed.unix_seconds - preempted.unix_seconds;
  if (failed.rank == preempted.rank || exit.out_of_memory() || delay <= 0 ||
      delay > kLongestCollectiveSeconds) {
    return false;
  }
  const bool has_trained_on =
      failed.step > preempted.step && !AreNeighbours(failed.step - 1, preempted.step);
  // NCCL's watchdog aborts a rank whose collective has timed out.
  if (exit.kind() == v1::Exit::KIND_DIED) return !has_trained_on || exit.follows_peer();
  // The clocks of two hosts do not show which came first.
  return IsBrokenCollective(exit) ||
         (!has_trained_on && delay < kSameFailureSeconds && failed.host == preempted.host);
}

RankEnd EndOf(const Incident& incident) {
  return {.host = incident.host(),
          .rank = incident.rank(),
          .step = incident.step(),
          .unix_seconds = incident.opened_unix_seconds()};
}

RankEnd EndOf(const v1::StreamHeader& stream, const v1::Record& exit) {
  return {.host = stream.host(),
          .rank = stream.rank(),
          .step = exit.step(),
          .unix_seconds = exit.wall_time_unix_seconds()};
}

// Returns how well an exit explains the end of a job. One rank's exception says more than the
// deaths of the others.
int InsightOf(const v1::Exit& exit) {
  if (exit.kind() == v1::Exit::KIND_FAILED) return 2;
  return exit.follows_peer() ? 0 : 1;
}

// Keeps the earlier values of the tags that a reopened writer did not log.
void MergeLastScalars(Incident& incident, std::span<const Incident::Tensor> scalars) {
  auto& kept = *incident.mutable_last_scalars();
  for (const Incident::Tensor& scalar : scalars) {
    const auto known = std::ranges::find(kept, scalar.name(), &Incident::Tensor::name);
    if (known != kept.end()) {
      *known = scalar;
    } else if (kept.size() < kMaxLastScalars) {
      *kept.Add() = scalar;
    }
  }
}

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
    if (incident->state() == Incident::STATE_RESOLVED ||
        std::ranges::any_of(incident->members(), &Incident::Member::silent))
      continue;
    MarkResolved(*incident, unix_seconds);
    resolved = incident;
  }
  resumptions_.Connect(stream);
  for (Incident* incident : index_->Find([&](const Incident& other) {
         return other.reason() == Incident::REASON_LOST &&
                other.state() == Incident::STATE_FIRING && resumptions_.Settles(stream, other);
       })) {
    index_->Edit(*incident).set_resumed_on(stream.host());
    MarkResolved(*incident, unix_seconds);
    resolved = incident;
  }
  return resolved;
}

void JobIncidents::Disconnect(uint64_t stream_id) {
  resumptions_.Disconnect(stream_id);
  ledger_->RemoveLive(stream_id);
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
    if (other.flapping() && !at_once) return false;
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
  if (record.exit().kind() == v1::Exit::KIND_NORMAL)
    return record.exit().notice_signal() == 0 ? nullptr : OnPreemption(stream, record, rules);
  Incident* preempted =
      ledger_->LatestOpen(List::WithReason(stream.job_id(), Incident::REASON_PREEMPTED), stream,
                          [](const Incident& other) { return !IsDormant(other); });
  if (preempted == nullptr) return OnFailure(stream, record, rules);
  if (!Contains(preempted->ranks(), stream.rank()) &&
      FollowsFrom(EndOf(*preempted), EndOf(stream, record), record.exit())) {
    index_->EditMember(*preempted, stream.stream_id(), record.sequence());
    return nullptr;
  }
  // The signal came from a launcher that saw this failure, and only arrived here first.
  if (record.wall_time_unix_seconds() < preempted->updated_unix_seconds() + kSameFailureSeconds)
    index_->Edit(*preempted).clear_severity();
  return OnFailure(stream, record, rules);
}

Incident* JobIncidents::OnPreemption(const v1::StreamHeader& stream, const v1::Record& record,
                                     Rules rules) {
  const double seen = record.wall_time_unix_seconds();
  // A parent may end its worker with SIGTERM and go on. If both are preempted, the parent says so.
  const auto is_parent = [&](const v1::StreamHeader& other) {
    return other.job_id() == stream.job_id() && other.rank() == stream.rank() &&
           other.host() == stream.host() && other.pid() != stream.pid() &&
           other.started_unix_seconds() < stream.started_unix_seconds();
  };
  if (std::ranges::any_of(ledger_->live() | std::views::values, is_parent)) return nullptr;
  Incident* failure = ledger_->LatestOpen(
      List::OfJob(stream.job_id()), stream,
      [&](const Incident& other) { return HasFailure(other) && !IsDormant(other); });
  if (failure != nullptr) {
    const bool is_untold = std::ranges::all_of(failure->deliveries(), [](const auto& delivery) {
      return delivery.severity() == Incident::SEVERITY_UNSPECIFIED;
    });
    // A peer's broken collective may arrive before the preemption that caused it.
    const bool is_consequence =
        IsEnding(*failure) && is_untold &&
        FollowsFrom(EndOf(stream, record), EndOf(*failure), failure->exit());
    if (!is_consequence) return nullptr;
    index_->Edit(*failure).clear_severity();
  }
  const Verdict verdict =
      VerdictOf(FindRule(rules, Incident::REASON_PREEMPTED, stream.run()), Incident::SEVERITY_INFO);
  Incident* incident = ledger_->LatestOpen(
      List::WithReason(stream.job_id(), Incident::REASON_PREEMPTED), stream,
      [&](const Incident& other) {
        return !IsDormant(other) && seen < other.updated_unix_seconds() + kLongestCollectiveSeconds;
      });
  if (incident == nullptr) {
    if (verdict.ignored()) return nullptr;
    incident =
        &ledger_->Open(stream, Incident::REASON_PREEMPTED, record.sequence(), record.step(), seen);
    *incident->mutable_exit() = record.exit();
  }
  index_->EditMember(*incident, stream.stream_id(), record.sequence());
  AddRank(*incident, stream.rank());
  MarkActive(*incident, record.step(), seen);
  return ledger_->ApplyVerdict(*incident, verdict) ? incident : nullptr;
}

Incident* JobIncidents::OnFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                  Rules rules) {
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
  const bool says_more =
      !incident->has_exit() || InsightOf(record.exit()) > InsightOf(incident->exit());
  const bool out_of_memory = incident->exit().out_of_memory() || record.exit().out_of_memory();
  // Receivers that were told of the incident must also be told of the failure.
  const bool is_new_kind = !incident->has_exit() || incident->exit().kind() != record.exit().kind();
  const bool alarming = says_more && is_new_kind &&
                        incident->severity() >= Incident::SEVERITY_WARNING &&
                        verdict.severity >= Incident::SEVERITY_WARNING;
  if (alarming) incident->set_alarms(incident->alarms() + 1);
  if (says_more) *incident->mutable_exit() = record.exit();
  incident->mutable_exit()->set_out_of_memory(out_of_memory);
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
  resumptions_.TakeSuccessorOf(stream);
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

std::vector<std::string> JobIncidents::StillFiring(const v1::StreamHeader& stream) const {
  std::vector<std::string> headlines;
  for (const Incident* incident : index_->All(List::OfJob(stream.job_id()))) {
    if (incident->state() != Incident::STATE_RESOLVED &&
        incident->reason() != Incident::REASON_FINISHED &&
        incident->severity() >= Incident::SEVERITY_WARNING && headlines.size() < kMaxStillFiring &&
        ledger_->Concerns(*incident, stream)) {
      headlines.push_back(Headline(*incident));
    }
  }
  return headlines;
}

const Incident* JobIncidents::Finish(const v1::StreamHeader& stream, const v1::Record& exit,
                                     std::span<const Incident::Tensor> last_scalars, Rules rules) {
  const Rule* rule = FindRule(rules, Incident::REASON_FINISHED, stream.run());
  if (rule == nullptr || rule->severity == Incident::SEVERITY_UNSPECIFIED ||
      exit.exit().cut_short() || stream.rank() != 0 || !stream.subrun().empty() ||
      ledger_->AnnouncedAt(stream, kFinishPosition) != nullptr) {
    return nullptr;
  }
  const bool awaits_status = exit.exit().awaits_status();
  const bool goes_on =
      std::ranges::any_of(ledger_->live() | std::views::values, [&](const auto& other) {
        return other.job_id() == stream.job_id() && other.rank() == 0 && other.subrun().empty();
      });
  const Incident* earlier_end =
      index_->Latest(List::OfJob(stream.job_id()), [&](const Incident& other) {
        const bool is_end = other.has_exit() || !other.stop_rule().empty() ||
                            other.reason() == Incident::REASON_FINISHED;
        return is_end && !IsDormant(other) && ledger_->Concerns(other, stream);
      });
  if ((goes_on && !awaits_status) || earlier_end != nullptr) return nullptr;

  // The stream that brings the status repeats the header of the writer that closed last, but under
  // `summaryd run` it comes from another process.
  Incident* dormant = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_FINISHED), [&](const Incident& other) {
        return IsDormant(other) && (ledger_->Concerns(other, stream) ||
                                    std::ranges::count(other.members(), ProcessOf(stream),
                                                       &Incident::Member::process) > 0);
      });
  const double unix_seconds = exit.wall_time_unix_seconds();
  double started = stream.started_unix_seconds();
  if (dormant != nullptr)
    started = std::min(started, dormant->opened_unix_seconds() - dormant->duration_seconds());
  Incident& incident =
      index_->Edit(dormant != nullptr ? *dormant
                                      : ledger_->Open(stream, Incident::REASON_FINISHED,
                                                      kFinishPosition, exit.step(), unix_seconds));
  incident.set_state(Incident::STATE_ENDED);
  incident.set_opened_unix_seconds(unix_seconds);
  incident.set_updated_unix_seconds(unix_seconds);
  if (!last_scalars.empty()) incident.set_step(exit.step());
  if (started > 0) incident.set_duration_seconds(std::max(unix_seconds - started, 0.0));
  MergeLastScalars(incident, last_scalars);
  if (dormant == nullptr) {
    Incident::Member& member = index_->EditMember(incident, stream.stream_id());
    member.set_exited(true);
    member.set_process(ProcessOf(stream));
  }
  if (awaits_status) {
    incident.set_routed_only(true);  // No receiver may hear of it yet.
    return nullptr;
  }

  v1::StreamHeader whole_job = stream;
  whole_job.set_started_unix_seconds(started);
  for (std::string& headline : StillFiring(whole_job))
    incident.add_still_firing(std::move(headline));
  incident.set_severity(rule->severity.value_or(Incident::SEVERITY_INFO));
  incident.set_rule(rule->name);
  incident.set_routed_only(rule->notify.has_value());
  if (rule->notify) incident.mutable_notify()->Add(rule->notify->begin(), rule->notify->end());
  return ledger_->Announce(&incident, stream, kFinishPosition);
}

const Incident* JobIncidents::Lose(const v1::StreamHeader& stream, int64_t step,
                                   double unix_seconds, Rules rules) {
  const bool is_resumed = resumptions_.TakeSuccessorOf(stream).has_value();
  // The scheduler killed the helper along with a job that had used up its grace period.
  if (stream.notice_signal() != 0) {
    v1::Record record;
    record.set_step(step);
    record.set_wall_time_unix_seconds(unix_seconds);
    record.mutable_exit()->set_notice_signal(stream.notice_signal());
    const Incident* news = OnPreemption(stream, record, rules);
    End(stream);
    return news;
  }
  for (Incident* other : index_->All(List::OfJob(stream.job_id()))) {
    if (other->state() != Incident::STATE_FIRING || other->reason() == Incident::REASON_LOST)
      continue;
    if (MemberOf(*other, stream.stream_id()) != nullptr)
      index_->EditMember(*other, stream.stream_id()).set_lost(true);
    EndIfOver(*other);
  }
  const Verdict verdict =
      VerdictOf(FindRule(rules, Incident::REASON_LOST, stream.run()), Incident::SEVERITY_WARNING);
  if (verdict.ignored() || is_resumed) return nullptr;
  Incident* incident = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_LOST), [&](const Incident& other) {
        return stream.started_unix_seconds() <= other.opened_unix_seconds() &&
               other.resumed_on().empty() &&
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
