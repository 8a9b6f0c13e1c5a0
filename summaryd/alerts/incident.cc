#include "summaryd/alerts/incident.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/checksum.h"
#include "runtime/findings/tracker.h"
#include "summaryd/alerts/grouping.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxListed = 50;
constexpr int kMaxRanks = 4096;
constexpr size_t kMaxSoleRanks = 256;
constexpr int64_t kSeveralRanks = -1;

// Returns a tensor's place in its training step, which is the same on every rank. A logged or
// tapped value may come from anywhere in the step. So it comes after a watched tensor that went bad
// on its own rank, and before a gradient that the ranks had exchanged.
std::pair<int, uint64_t> PlaceInStep(const Incident::Tensor& tensor) {
  constexpr int kLogged = v1::Watched::PHASE_BACKWARD + 1;
  const v1::Watched& watched = tensor.watched();
  if (!tensor.has_watched()) return {kLogged, 0};
  if (watched.phase() == v1::Watched::PHASE_UPDATE) return {kLogged + 2, watched.order()};
  return {watched.exchanged() ? kLogged + 1 : watched.phase(), watched.order()};
}

// The harmless values of all watches count as one watch's, since they share an incident.
uint32_t WatchOf(const v1::Finding& finding) {
  return finding.harm() == v1::Finding::HARM_NONE ? 0 : finding.watch();
}

uint64_t NameAndStep(const Incident::Tensor& tensor) {
  return StableHash(tensor.name()) + static_cast<uint64_t>(tensor.step());
}

void CountRank(Incident& incident, const Incident::Tensor& tensor) {
  if (tensor.has_watched() || (incident.has_first() && tensor.step() > incident.first().step()))
    return;
  auto& ranks = *incident.mutable_sole_ranks();
  if (const auto known = ranks.find(NameAndStep(tensor)); known != ranks.end()) {
    if (known->second != int64_t{tensor.rank()}) known->second = kSeveralRanks;
  } else if (ranks.size() < kMaxSoleRanks) {
    ranks[NameAndStep(tensor)] = tensor.rank();
  }
}

// Whether the tensor was logged at the step of the incident's first tensor, and is bad on no other
// rank.
bool IsAlone(const Incident& incident, const Incident::Tensor& tensor) {
  if (tensor.has_watched() || tensor.step() != incident.first().step()) return false;
  const auto known = incident.sole_ranks().find(NameAndStep(tensor));
  return known != incident.sole_ranks().end() && known->second != kSeveralRanks;
}

// Removes one tensor from a `followed` list that is one too long, but none that may yet be blamed.
void Shorten(Incident& incident) {
  auto& followed = *incident.mutable_followed();
  int place = kMaxListed;
  // The loss ends the chain that people look for, however deep the model is.
  if (followed[place].watched().subject() == v1::Watched::SUBJECT_LOSS) --place;
  while (place >= 0 && IsAlone(incident, followed[place])) --place;
  followed.DeleteSubrange(place < 0 ? kMaxListed : place, 1);
}

// Among values that ranks logged at one step, one that is bad on a single rank is where the trouble
// began: the others, such as a gradient's norm, got it from the all-reduce. Returns whether that
// changed the first.
bool BlameTheLoneRank(Incident& incident) {
  const Incident::Tensor& first = incident.first();
  if (first.has_watched() || incident.ranks_size() < 2) return false;
  auto& followed = *incident.mutable_followed();
  if (!incident.sole_ranks().contains(NameAndStep(first)) || IsAlone(incident, first)) return false;
  auto better = std::ranges::find_if(
      followed, [&](const Incident::Tensor& tensor) { return IsAlone(incident, tensor); });
  if (better == followed.end()) {
    // The first tensor only seemed alone while the other ranks' findings were on their way. Go back
    // to the earliest.
    better = std::ranges::find_if(followed, [&](const Incident::Tensor& tensor) {
      return tensor.stream_id() == first.stream_id() &&
             tensor.seen_unix_seconds() < first.seen_unix_seconds();
    });
    for (auto twin = followed.begin(); better != followed.end() && twin != followed.end(); ++twin) {
      if (NameAndStep(*twin) == NameAndStep(*better) && twin->rank() < better->rank())
        better = twin;
    }
  }
  if (better == followed.end()) return false;
  incident.mutable_first()->Swap(&*better);
  return true;
}

}  // namespace

Incident::Tensor WithOrigin(Incident::Tensor tensor, const v1::StreamHeader& stream,
                            double unix_seconds) {
  tensor.set_rank(stream.rank());
  tensor.set_host(stream.host());
  tensor.set_subrun(stream.subrun());
  tensor.set_seen_unix_seconds(unix_seconds);
  tensor.set_stream_id(stream.stream_id());
  tensor.set_process(ProcessOf(stream));
  return tensor;
}

Incident::Tensor TensorOf(const v1::StreamHeader& stream, const v1::Record& record,
                          const v1::Streak& streak) {
  const v1::Finding& finding = record.finding();
  Incident::Tensor tensor;
  tensor.set_name(record.tag());
  tensor.set_step(record.step());
  *tensor.mutable_counts() = finding.counts();
  *tensor.mutable_recent() = finding.recent();
  *tensor.mutable_timing() = finding.timing();
  if (finding.has_watched()) *tensor.mutable_watched() = finding.watched();
  tensor.set_backdated(finding.has_watched());
  tensor.set_watch(WatchOf(finding));
  tensor.set_under_watch(finding.under_watch());
  if (streak.length() <= 1 || !std::isfinite(streak.start_unix_seconds()))
    return WithOrigin(std::move(tensor), stream, record.wall_time_unix_seconds());
  tensor.set_step(streak.start_step());
  tensor.set_backdated(true);
  tensor.mutable_timing()->set_order(streak.start_order());
  return WithOrigin(std::move(tensor), stream, streak.start_unix_seconds());
}

Answer AnswerOf(const v1::Watched& watched) {
  if (!watched.op().empty()) return Answer::kMadeHere;
  // A note says why no op is named. The step itself may then have made a model's input.
  const bool came_in = watched.phase() == v1::Watched::PHASE_INPUT && watched.note().empty();
  return came_in ? Answer::kCameIn : Answer::kNotSeen;
}

bool HasAnswer(const Incident& incident) {
  return incident.first().has_watched() && !incident.first().has_value();
}

const Incident::Member* MemberOf(const Incident& incident, uint64_t stream_id) {
  const auto member =
      std::ranges::find(incident.members(), stream_id, &Incident::Member::stream_id);
  return member == incident.members().end() ? nullptr : &*member;
}

uint64_t KeyOf(const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  const uint64_t subject =
      finding.has_watched() ? static_cast<uint32_t>(finding.watched().subject()) + 1 : 0;
  return StableHash(record.tag()) + (subject << 8U) + static_cast<uint32_t>(finding.harm()) +
         (uint64_t{finding.attempt()} << 16U) + (uint64_t{WatchOf(finding)} << 40U);
}

const Incident::Tensor& LatestTensor(const Incident& incident) {
  return incident.followed().empty() ? incident.first() : *incident.followed().rbegin();
}

bool HoldsAsBad(const Incident& incident, uint64_t stream_id, uint64_t key) {
  const Incident::Member* member = MemberOf(incident, stream_id);
  return member != nullptr && std::ranges::count(member->bad_tags(), key) > 0;
}

// One process numbers its tensors in execution order. The processes of one rank share a clock, but
// may count steps differently. Ranks count steps alike, but their clocks may differ.
bool RanBefore(const Incident::Tensor& newcomer, const Incident::Tensor& other) {
  if (newcomer.process() == other.process() && newcomer.timing().order() != 0 &&
      other.timing().order() != 0)
    return newcomer.timing().order() < other.timing().order();
  if (newcomer.stream_id() == other.stream_id() && !newcomer.backdated()) return false;
  if (newcomer.rank() == other.rank())
    return newcomer.seen_unix_seconds() < other.seen_unix_seconds();
  if (newcomer.step() != other.step()) return newcomer.step() < other.step();
  if (PlaceInStep(newcomer) != PlaceInStep(other))
    return PlaceInStep(newcomer) < PlaceInStep(other);
  return newcomer.name() == other.name() && newcomer.rank() < other.rank();
}

size_t TiedWithFirst(const Incident& incident) {
  const Incident::Tensor& first = incident.first();
  if (first.timing().order() == 0 || !first.watched().op().empty()) return 0;
  return std::ranges::count_if(incident.followed(), [&](const Incident::Tensor& other) {
    return other.process() == first.process() && other.timing().order() == first.timing().order() &&
           other.watched().subject() == first.watched().subject();
  });
}

bool AddTensor(Incident& incident, Incident::Tensor tensor) {
  const auto same = [&](const Incident::Tensor& other) {
    return other.name() == tensor.name() && other.rank() == tensor.rank() &&
           other.subrun() == tensor.subrun() && other.has_watched() == tensor.has_watched() &&
           other.watched().subject() == tensor.watched().subject();
  };
  CountRank(incident, tensor);
  if (!incident.has_first()) {
    *incident.mutable_first() = std::move(tensor);
    return true;
  }
  bool earlier = RanBefore(tensor, incident.first());
  if (earlier) incident.mutable_first()->Swap(&tensor);
  if (same(incident.first()) || std::ranges::any_of(incident.followed(), same)) return earlier;
  incident.set_followed_count(incident.followed_count() + 1);
  auto& followed = *incident.mutable_followed();
  *followed.Add() = std::move(tensor);
  for (int i = followed.size() - 1; i > 0 && RanBefore(followed[i], followed[i - 1]); --i) {
    followed.SwapElements(i, i - 1);
  }
  earlier |= BlameTheLoneRank(incident);
  if (followed.size() > kMaxListed) Shorten(incident);
  return earlier;
}

bool IsTied(const Incident& incident) {
  const Incident::Tensor& first = incident.first();
  return !first.has_watched() && incident.sole_ranks().contains(NameAndStep(first)) &&
         !IsAlone(incident, first);
}

void AddRank(Incident& incident, uint32_t rank) {
  auto& ranks = *incident.mutable_ranks();
  if (ranks.size() >= kMaxRanks || std::ranges::binary_search(ranks, rank)) return;
  ranks.Add(rank);
  std::rotate(std::upper_bound(ranks.begin(), ranks.end() - 1, rank), ranks.end() - 1, ranks.end());
}

void Blame(Incident& incident, const std::string& tag) {
  if (incident.first().name() == tag) return;
  const auto listed = std::ranges::find(*incident.mutable_followed(), tag, &Incident::Tensor::name);
  if (listed != incident.mutable_followed()->end()) incident.mutable_first()->Swap(&*listed);
}

bool Escalate(Incident& incident, const Verdict& verdict) {
  const bool raised = verdict.severity > incident.severity();
  if (incident.severity() < Incident::SEVERITY_WARNING) incident.set_routed_only(true);
  if (verdict.severity >= Incident::SEVERITY_WARNING) {
    // A tensor that is only spread keeps a rule's choice of receivers, unless the rule chose none.
    const bool is_spread = incident.diverged() && !raised && verdict.rule.empty();
    if (!verdict.routed_only && (!is_spread || incident.notify().empty()))
      incident.clear_routed_only();
    for (const std::string& name : verdict.notify) {
      if (std::ranges::count(incident.notify(), name) == 0) incident.add_notify(name);
    }
  }
  if (raised) {
    incident.set_severity(verdict.severity);
    incident.set_rule(verdict.rule);
  }
  const bool stops = incident.stop_rule().empty() && !verdict.stop_rule.empty();
  if (stops) {
    incident.set_stop_rule(verdict.stop_rule);
    incident.set_alarms(incident.alarms() + 1);
  }
  return raised || stops;
}

bool MarkActive(Incident& incident, int64_t step, double unix_seconds) {
  const bool relapse = incident.state() == Incident::STATE_RESOLVED;
  if (relapse) {
    incident.set_relapses(incident.relapses() + 1);
    incident.set_relapse_step(step);
  }
  incident.set_state(Incident::STATE_FIRING);
  incident.set_updated_unix_seconds(std::max(incident.updated_unix_seconds(), unix_seconds));
  return relapse;
}

void MarkResolved(Incident& incident, double unix_seconds) {
  incident.set_state(Incident::STATE_RESOLVED);
  incident.set_resolved_unix_seconds(unix_seconds);
}

bool IsEnding(const Incident& incident) {
  return incident.reason() == Incident::REASON_FAILED || incident.reason() == Incident::REASON_DIED;
}

bool HasLaterExit(const Incident& incident) {
  return incident.has_exit() &&
         (incident.has_first() || incident.has_unchecked() || incident.has_skip_share() ||
          incident.reason() == Incident::REASON_QUIET);
}

bool IsNonfinite(const Incident& incident) {
  return incident.reason() == Incident::REASON_NONFINITE;
}

bool CanExplain(const Incident& incident, Incident::Severity severity) {
  if (incident.severity() < Incident::SEVERITY_WARNING) return false;
  return IsEnding(incident) ||
         (IsNonfinite(incident) && !incident.excused() && incident.severity() >= severity);
}

bool CanRelapse(const Incident& incident, double unix_seconds) {
  return incident.state() == Incident::STATE_RESOLVED &&
         unix_seconds - incident.resolved_unix_seconds() < kRelapseSeconds;
}

bool AreNeighbours(int64_t step, int64_t other) {
  return static_cast<uint64_t>(std::max(step, other)) -
             static_cast<uint64_t>(std::min(step, other)) <=
         1;
}

uint64_t SequenceAt(double unix_seconds) {
  return static_cast<uint64_t>(std::clamp(unix_seconds, 0.0, 1e10) * 1e6);
}

}  // namespace summaryd
