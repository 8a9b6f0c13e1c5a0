// The part of IncidentBook that finds incidents, and keeps track of their changes.
#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/incident_book.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxAnnouncements = 100;

}  // namespace

void IncidentBook::Load(std::vector<Incident> incidents) {
  for (Incident& incident : incidents) {
    if (Latest([&](const Incident& known) { return known.id() == incident.id(); }) == nullptr) {
      incidents_.push_back(std::move(incident));
    }
  }
}

const Incident* IncidentBook::StopFor(const v1::StreamHeader& stream) {
  return LatestOf(stream, [](const Incident& incident) {
    return !incident.stop_rule().empty() && incident.state() == Incident::STATE_FIRING;
  });
}

bool IncidentBook::IsLive(const Incident& incident) const {
  return std::ranges::any_of(live_,
                             [&](const auto& live) { return Concerns(incident, live.second); });
}

bool IncidentBook::HoldsBreachOf(const v1::StreamHeader& stream) {
  return LatestWith(stream, [](const Incident& incident, const Incident::Member& member) {
           return incident.first().has_value() && !member.bad_tags().empty();
         }) != nullptr;
}

Incident* IncidentBook::HolderOf(const v1::StreamHeader& stream, Reason reason, uint64_t key) {
  return Latest([&](const Incident& incident) {
    return incident.reason() == reason && HoldsAsBad(incident, stream.stream_id(), key);
  });
}

bool IncidentBook::CanRelapse(const Incident& incident, double unix_seconds) {
  return incident.state() == Incident::STATE_RESOLVED &&
         unix_seconds - incident.resolved_unix_seconds() < FindingTracker::kRelapseSeconds;
}

Incident* IncidentBook::RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                                  double unix_seconds) {
  return LatestWith(stream, [&](const Incident& incident, const Incident::Member& member) {
    return incident.reason() == reason && CanRelapse(incident, unix_seconds) &&
           Contains(member.recovered_tags(), key);
  });
}

Incident* IncidentBook::Announce(Incident* news, const v1::StreamHeader& stream,
                                 uint64_t position) {
  if (news == nullptr) return nullptr;
  Incident::Member& member = Touch(*news, stream.stream_id());
  if (member.announced_sequences_size() < kMaxAnnouncements) {
    member.add_announced_sequences(position);
  }
  return news;
}

Incident* IncidentBook::AnnouncedAt(const v1::StreamHeader& stream, uint64_t position) {
  return LatestWith(stream, [&](const Incident&, const Incident::Member& member) {
    return Contains(member.announced_sequences(), position);
  });
}

std::vector<Incident*> IncidentBook::Find(Predicate wanted) {
  std::vector<Incident*> found;
  for (Incident& incident : incidents_) {
    if (wanted(incident)) found.push_back(&incident);
  }
  return found;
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

Incident* IncidentBook::LatestWith(const v1::StreamHeader& stream, MemberPredicate matches) {
  return Latest([&](const Incident& incident) {
    const Incident::Member* member = MemberOf(incident, stream.stream_id());
    return member != nullptr && matches(incident, *member);
  });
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
  incident.set_historic(historic_jobs_.contains(stream.job_id()));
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
