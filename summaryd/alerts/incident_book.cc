#include "summaryd/alerts/incident_book.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxListed = 50;
constexpr int kMaxBadTags = 1000;  // For each stream. More are counted, but not waited for.
constexpr int kMaxAnnouncements = 100;

const Incident::Member* MemberOf(const Incident& incident, uint64_t stream_id) {
  const auto member =
      std::ranges::find(incident.members(), stream_id, &Incident::Member::stream_id);
  return member == incident.members().end() ? nullptr : &*member;
}

template <typename Range>
bool Contains(const Range& values, uint64_t value) {
  return std::ranges::find(values, value) != values.end();
}

bool HoldsAsBad(const Incident& incident, uint64_t stream_id, const std::string& tag) {
  const Incident::Member* member = MemberOf(incident, stream_id);
  return member != nullptr && Contains(member->bad_tags(), StableHash(tag));
}

bool IsMereWarning(const Incident& incident) {
  return incident.reason() == Incident::REASON_NONFINITE &&
         incident.severity() < Incident::SEVERITY_CRITICAL;
}

// Whether later trouble in the job may be put down to this incident.
bool IsCause(const Incident& incident) {
  return incident.reason() != Incident::REASON_LOST && !IsMereWarning(incident);
}

uint64_t Distance(int64_t a, int64_t b) {
  return static_cast<uint64_t>(std::max(a, b)) - static_cast<uint64_t>(std::min(a, b));
}

// Within a stream, findings arrive in order. Ranks keep step with each other but not their clocks,
// while the processes of one rank share a clock but not what their steps count.
bool RanBefore(const Incident::Tensor& newcomer, const Incident::Tensor& first) {
  if (newcomer.stream_id() == first.stream_id()) return false;
  if (newcomer.rank() != first.rank() && newcomer.step() != first.step()) {
    return newcomer.step() < first.step();
  }
  return newcomer.seen_unix_seconds() < first.seen_unix_seconds();
}

// Returns whether `tensor` became the incident's first.
bool AddTensor(Incident& incident, Incident::Tensor tensor) {
  const auto same = [&](const Incident::Tensor& other) {
    return other.name() == tensor.name() && other.rank() == tensor.rank();
  };
  if (!incident.has_first()) {
    *incident.mutable_first() = std::move(tensor);
    return true;
  }
  const bool earlier = RanBefore(tensor, incident.first());
  if (earlier) incident.mutable_first()->Swap(&tensor);
  if (same(incident.first()) || std::ranges::any_of(incident.followed(), same)) return earlier;
  incident.set_followed_count(incident.followed_count() + 1);
  auto& followed = *incident.mutable_followed();
  *followed.Add() = std::move(tensor);
  for (int i = followed.size() - 1; i > 0 && RanBefore(followed[i], followed[i - 1]); --i) {
    followed.SwapElements(i, i - 1);
  }
  if (followed.size() > kMaxListed) followed.RemoveLast();
  return earlier;
}

// Of several scalars that were Inf from the start, the one that got worse is to blame.
void Blame(Incident& incident, const std::string& tag) {
  if (incident.first().name() == tag) return;
  const auto listed = std::ranges::find(*incident.mutable_followed(), tag, &Incident::Tensor::name);
  if (listed != incident.mutable_followed()->end()) incident.mutable_first()->Swap(&*listed);
}

// Returns whether that is an escalation.
bool RaiseTo(Incident& incident, Incident::Severity severity) {
  if (severity <= incident.severity()) return false;
  incident.set_severity(severity);
  return true;
}

void MarkActive(Incident& incident, double unix_seconds) {
  incident.set_state(Incident::STATE_FIRING);
  incident.set_updated_unix_seconds(std::max(incident.updated_unix_seconds(), unix_seconds));
}

}  // namespace

void IncidentBook::Load(std::vector<Incident> incidents) {
  for (Incident& incident : incidents) {
    if (Latest([&](const Incident& known) { return known.id() == incident.id(); }) == nullptr) {
      incidents_.push_back(std::move(incident));
    }
  }
}

const Incident* IncidentBook::Connect(const v1::StreamHeader& stream) {
  live_[stream.stream_id()] = stream;
  Incident* lost = Latest([&](const Incident& incident) {
    const Incident::Member* member = MemberOf(incident, stream.stream_id());
    return member != nullptr && member->silent();
  });
  if (lost == nullptr) return nullptr;
  Touch(*lost, stream.stream_id()).set_silent(false);
  if (std::ranges::any_of(lost->members(), &Incident::Member::silent)) return nullptr;
  lost->set_state(Incident::STATE_RESOLVED);
  return lost;
}

IncidentBook::News IncidentBook::Apply(const v1::StreamHeader& stream, const v1::Record& record) {
  const auto has_member = [&](auto condition) {
    return Latest([&](const Incident& incident) {
      const Incident::Member* member = MemberOf(incident, stream.stream_id());
      return member != nullptr && condition(*member);
    });
  };
  Incident* news = nullptr;
  const bool replayed = has_member([&](const auto& member) {
                          return member.applied_sequence() >= record.sequence();
                        }) != nullptr;
  if (replayed) {
    news = has_member([&](const auto& member) {
      return Contains(member.announced_sequences(), record.sequence());
    });
  } else {
    if (record.has_finding()) {
      news = record.finding().recovered() ? OnRecovery(stream, record) : OnBadValue(stream, record);
    } else if (record.exit().kind() != v1::Exit::KIND_NORMAL) {
      news = OnFailure(stream, record);
    }
    if (news != nullptr) {
      Incident::Member& member = Touch(*news, stream.stream_id());
      if (member.announced_sequences_size() < kMaxAnnouncements)
        member.add_announced_sequences(record.sequence());
    }
  }
  if (record.has_exit()) OnExit(stream, record);
  return {.incident = news, .replayed = replayed};
}

Incident* IncidentBook::IncidentFor(const v1::StreamHeader& stream, const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  Incident* holder = Latest([&](const Incident& incident) {
    return HoldsAsBad(incident, stream.stream_id(), record.tag());
  });
  if (holder != nullptr && (IsCause(*holder) || finding.inf_from_start())) return holder;

  Incident* cause = LatestOf(stream, IsCause);
  if (cause != nullptr && (finding.finite_steps_since_onset() < kSeparateCause ||
                           Distance(record.step(), cause->step()) < kSeparateCause)) {
    return cause;
  }
  if (holder != nullptr) return holder;
  // A best_loss that starts at Inf causes nothing, but a loss that does is followed at once.
  return LatestOf(stream, [&](const Incident& incident) {
    return IsMereWarning(incident) &&
           (finding.inf_from_start() || Distance(record.step(), incident.step()) <= 1);
  });
}

Incident* IncidentBook::OnBadValue(const v1::StreamHeader& stream, const v1::Record& record) {
  const double seen = record.wall_time_unix_seconds();
  Incident* known = IncidentFor(stream, record);
  Incident& incident =
      known != nullptr ? *known : Open(stream, record.sequence(), record.step(), seen);
  const bool held = HoldsAsBad(incident, stream.stream_id(), record.tag());
  Incident::Member& member = Touch(incident, stream.stream_id(), record.sequence());
  member.set_exited(false);
  MarkActive(incident, seen);

  const bool excused = record.finding().inf_from_start();
  bool news = RaiseTo(incident, excused ? Incident::SEVERITY_WARNING : Incident::SEVERITY_CRITICAL);
  if (held) {
    if (news) Blame(incident, record.tag());
  } else if (member.bad_tags_size() < kMaxBadTags || record.finding().occurrences() <= 1) {
    if (member.bad_tags_size() < kMaxBadTags) member.add_bad_tags(StableHash(record.tag()));
    Incident::Tensor tensor;
    tensor.set_name(record.tag());
    tensor.set_step(record.step());
    tensor.set_rank(stream.rank());
    *tensor.mutable_counts() = record.finding().counts();
    tensor.set_seen_unix_seconds(seen);
    tensor.set_stream_id(stream.stream_id());
    // An excused Inf that arrives late must not take the blame from a real fault.
    if (excused && IsCause(incident) && incident.has_first() &&
        RanBefore(tensor, incident.first())) {
      return nullptr;
    }
    news |= AddTensor(incident, std::move(tensor));
  }
  incident.set_reason(Incident::REASON_NONFINITE);
  incident.set_step(incident.first().step());
  return news ? &incident : nullptr;
}

Incident* IncidentBook::OnRecovery(const v1::StreamHeader& stream, const v1::Record& record) {
  Incident* news = nullptr;
  for (Incident& incident : incidents_) {
    if (!HoldsAsBad(incident, stream.stream_id(), record.tag())) continue;
    auto& tags = *Touch(incident, stream.stream_id(), record.sequence()).mutable_bad_tags();
    tags.erase(std::ranges::find(tags, StableHash(record.tag())));
    const bool healthy = std::ranges::all_of(
        incident.members(),
        [](const Incident::Member& member) { return member.bad_tags().empty(); });
    if (healthy && !incident.has_exit()) {
      incident.set_state(Incident::STATE_RESOLVED);
      news = &incident;
    }
  }
  return news;
}

Incident* IncidentBook::OnFailure(const v1::StreamHeader& stream, const v1::Record& record) {
  const double seen = record.wall_time_unix_seconds();
  Incident* cause = LatestOf(stream, IsCause);
  Incident& incident =
      cause != nullptr ? *cause : Open(stream, record.sequence(), record.step(), seen);
  Touch(incident, stream.stream_id(), record.sequence());
  MarkActive(incident, seen);
  // One rank's exception says more than the deaths of the others.
  const bool failed = record.exit().kind() == v1::Exit::KIND_FAILED;
  if (!incident.has_exit() || (failed && incident.exit().kind() != v1::Exit::KIND_FAILED)) {
    *incident.mutable_exit() = record.exit();
    if (!incident.has_first()) {
      incident.set_reason(failed ? Incident::REASON_FAILED : Incident::REASON_DIED);
      incident.set_step(record.step());
      incident.set_rank(stream.rank());
      incident.set_host(stream.host());
    }
  }
  return RaiseTo(incident, failed ? Incident::SEVERITY_CRITICAL : Incident::SEVERITY_WARNING)
             ? &incident
             : nullptr;
}

void IncidentBook::OnExit(const v1::StreamHeader& stream, const v1::Record& record) {
  live_.erase(stream.stream_id());
  for (Incident& incident : incidents_) {
    if (incident.state() != Incident::STATE_FIRING || incident.job_id() != stream.job_id())
      continue;
    const Incident::Member* member = MemberOf(incident, stream.stream_id());
    if (member != nullptr && !member->exited()) {
      Touch(incident, stream.stream_id(), record.sequence()).set_exited(true);
    }
    if (std::ranges::all_of(incident.members(), &Incident::Member::exited) &&
        std::ranges::none_of(live_,
                             [&](const auto& live) { return Concerns(incident, live.second); })) {
      incident.set_state(Incident::STATE_ENDED);
      changed_[&incident];
    }
  }
}

const Incident* IncidentBook::Lose(const v1::StreamHeader& stream, int64_t step,
                                   double unix_seconds) {
  Incident* known = Latest([&](const Incident& incident) {
    return incident.reason() == Incident::REASON_LOST &&
           incident.state() == Incident::STATE_FIRING && incident.job_id() == stream.job_id() &&
           stream.started_unix_seconds() <= incident.opened_unix_seconds();
  });
  // No record opens it, so the time stands in for a sequence number.
  Incident& incident = known != nullptr ? *known
                                        : Open(stream, static_cast<uint64_t>(unix_seconds * 1e6),
                                               step, unix_seconds);
  incident.set_reason(Incident::REASON_LOST);
  incident.set_severity(Incident::SEVERITY_WARNING);
  Touch(incident, stream.stream_id()).set_silent(true);
  return known != nullptr ? nullptr : &incident;
}

void IncidentBook::NotePost(const Incident& sent, bool settled) {
  Incident* incident = Latest([&](const Incident& known) { return known.id() == sent.id(); });
  if (incident == nullptr || (!settled && incident->post_failed())) return;
  changed_[incident];
  incident->set_post_failed(!settled);
  if (!settled) return;
  incident->set_notified_severity(sent.severity());
  incident->set_notified_resolved(sent.state() == Incident::STATE_RESOLVED);
}

std::vector<Incident> IncidentBook::TakeChanges() {
  std::vector<Incident> changes;
  for (Incident& incident : incidents_) {
    const auto changed = changed_.find(&incident);
    if (changed == changed_.end()) continue;
    incident.set_revision(incident.revision() + 1);
    google::protobuf::RepeatedPtrField<Incident::Member> members;
    members.Swap(incident.mutable_members());
    Incident& change = changes.emplace_back(incident);
    members.Swap(incident.mutable_members());
    for (const Incident::Member& member : incident.members()) {
      if (changed->second.contains(member.stream_id())) *change.add_members() = member;
    }
  }
  changed_.clear();
  return changes;
}

void IncidentBook::Repeat(Predicate wanted) {
  for (Incident& incident : incidents_) {
    if (!wanted(incident)) continue;
    for (const Incident::Member& member : incident.members())
      changed_[&incident].insert(member.stream_id());
  }
}

Incident* IncidentBook::Latest(Predicate matches) {
  for (Incident& incident : std::views::reverse(incidents_)) {
    if (matches(incident)) return &incident;
  }
  return nullptr;
}

Incident* IncidentBook::LatestOf(const v1::StreamHeader& stream, Predicate matches) {
  return Latest([&](const Incident& incident) {
    return incident.state() != Incident::STATE_RESOLVED && matches(incident) &&
           Concerns(incident, stream);
  });
}

// A job's id can outlast an attempt: a notebook runs its cell again, a launcher reuses its port.
// So the stream must also have overlapped with the trouble.
bool IncidentBook::Concerns(const Incident& incident, const v1::StreamHeader& stream) const {
  return incident.job_id() == stream.job_id() &&
         (stream.started_unix_seconds() <= incident.updated_unix_seconds() ||
          std::ranges::any_of(incident.members(), [&](const Incident::Member& member) {
            return live_.contains(member.stream_id());
          }));
}

Incident& IncidentBook::Open(const v1::StreamHeader& stream, uint64_t sequence, int64_t step,
                             double unix_seconds) {
  Incident& incident = incidents_.emplace_back();
  incident.set_id(Hex(StableHash(absl::StrCat(stream.stream_id(), ":", sequence))).substr(0, 12));
  incident.set_run(stream.run());
  incident.set_job_id(stream.job_id());
  incident.set_step(step);
  incident.set_host(stream.host());
  incident.set_rank(stream.rank());
  incident.set_opened_unix_seconds(unix_seconds);
  incident.set_updated_unix_seconds(unix_seconds);
  return incident;
}

Incident::Member& IncidentBook::Touch(Incident& incident, uint64_t stream_id, uint64_t sequence) {
  changed_[&incident].insert(stream_id);
  auto& members = *incident.mutable_members();
  const auto known = std::ranges::find(members, stream_id, &Incident::Member::stream_id);
  Incident::Member& member = known != members.end() ? *known : *members.Add();
  member.set_stream_id(stream_id);
  member.set_applied_sequence(std::max(member.applied_sequence(), sequence));
  return member;
}

}  // namespace summaryd
