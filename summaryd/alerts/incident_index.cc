#include "summaryd/alerts/incident_index.h"

#include <algorithm>
#include <ranges>

#include "summaryd/alerts/grouping.h"

namespace summaryd {

using v1::Incident;

Incident& IncidentIndex::Add(Incident incident) {
  AddToLists(incidents_.emplace_back(std::move(incident)));
  return incidents_.back();
}

void IncidentIndex::Replace(Incident& known, Incident later) {
  known = std::move(later);
  AddToLists(known);
}

void IncidentIndex::AddToLists(Incident& added) {
  const uint64_t job_id = added.job_id();
  AddTo(List::OfJob(job_id), added);
  AddTo(List::WithReason(job_id, added.reason()), added);
  if (!added.stop_rule().empty()) AddTo(List::WithStop(job_id), added);
  if (added.has_first()) AddTo(List::WithSeries(job_id, SeriesOf(added.first())), added);
  for (const Incident::Tensor& tensor : added.followed())
    AddTo(List::WithSeries(job_id, SeriesOf(tensor)), added);
  for (const Incident::Member& member : added.members()) {
    const uint64_t id = member.stream_id();
    AddTo(List::WithMember(id), added);
    for (const uint64_t key : member.bad_tags()) AddTo(List::WithTensor(id, key), added);
    for (const uint64_t key : member.recovered_tags()) AddTo(List::WithTensor(id, key), added);
    for (const uint64_t at : member.announced_sequences()) AddTo(List::AnnouncedBy(id, at), added);
    for (const uint32_t watch : member.watches()) AddTo(List::WithWatch(job_id, watch), added);
    NoteApplied(added, member);
  }
}

void IncidentIndex::AddTo(const List& list, Incident& incident) {
  std::vector<Incident*>& entries = lists_[list.key];
  if (!entries.empty() && entries.back() == &incident) return;
  std::erase(entries, &incident);
  entries.push_back(&incident);
}

std::span<Incident* const> IncidentIndex::All(const List& list) const {
  const auto found = lists_.find(list.key);
  return found == lists_.end() ? std::span<Incident* const>() : found->second;
}

Incident* IncidentIndex::Latest(const List& list, Predicate matches, size_t depth) const {
  const std::span<Incident* const> all = All(list);
  for (size_t back = 1; back <= std::min(depth, all.size()); ++back) {
    if (matches(*all[all.size() - back])) return all[all.size() - back];
  }
  return nullptr;
}

std::vector<Incident*> IncidentIndex::Find(Predicate wanted) {
  std::vector<Incident*> found;
  for (Incident& incident : incidents_) {
    if (wanted(incident)) found.push_back(&incident);
  }
  return found;
}

Incident& IncidentIndex::Edit(Incident& incident) {
  if (changed_members_.try_emplace(&incident).second) changed_.push_back(&incident);
  return incident;
}

Incident::Member& IncidentIndex::EditMember(Incident& incident, uint64_t stream_id,
                                            uint64_t sequence) {
  changed_members_[&Edit(incident)].insert(stream_id);
  auto& members = *incident.mutable_members();
  const auto known = std::ranges::find(members, stream_id, &Incident::Member::stream_id);
  if (known == members.end()) AddTo(List::WithMember(stream_id), incident);
  Incident::Member& member = known != members.end() ? *known : *members.Add();
  member.set_stream_id(stream_id);
  member.set_applied_sequence(std::max(member.applied_sequence(), sequence));
  NoteApplied(incident, member);
  return member;
}

void IncidentIndex::NoteDataApplied(Incident& incident, uint64_t stream_id, uint64_t sequence) {
  Incident::Member& member = EditMember(incident, stream_id);
  member.set_applied_data_sequence(std::max(member.applied_data_sequence(), sequence));
  NoteApplied(incident, member);
}

void IncidentIndex::AddWatch(Incident& incident, uint64_t stream_id, uint32_t watch) {
  constexpr int kMaxWatches = 1000;
  if (watch == 0) return;
  Incident::Member& member = EditMember(incident, stream_id);
  if (member.watches_size() < kMaxWatches && std::ranges::count(member.watches(), watch) == 0)
    member.add_watches(watch);
  AddTo(List::WithWatch(incident.job_id(), watch), incident);
}

void IncidentIndex::NoteApplied(const Incident& incident, const Incident::Member& member) {
  uint64_t& urgent = applied_[member.stream_id()];
  urgent = std::max(urgent, member.applied_sequence());
  uint64_t& data = data_applied_[{member.stream_id(), incident.reason()}];
  data = std::max(data, member.applied_data_sequence());
}

bool IncidentIndex::IsApplied(uint64_t stream_id, uint64_t sequence) const {
  const auto found = applied_.find(stream_id);
  return found != applied_.end() && found->second >= sequence;
}

bool IncidentIndex::IsDataApplied(uint64_t stream_id, Incident::Reason reason,
                                  uint64_t sequence) const {
  const auto found = data_applied_.find(std::pair<uint64_t, int>(stream_id, reason));
  return found != data_applied_.end() && found->second >= sequence;
}

std::vector<Incident> IncidentIndex::TakeChanges() {
  std::vector<Incident> changes;
  for (Incident* incident : std::exchange(changed_, {})) {
    incident->set_revision(incident->revision() + 1);
    google::protobuf::RepeatedPtrField<Incident::Member> members;
    members.Swap(incident->mutable_members());
    Incident& change = changes.emplace_back(*incident);
    members.Swap(incident->mutable_members());
    const std::set<uint64_t>& streams = changed_members_[incident];
    for (const Incident::Member& member : incident->members()) {
      if (streams.contains(member.stream_id())) *change.add_members() = member;
    }
  }
  changed_members_.clear();
  return changes;
}

void IncidentIndex::Repeat(Predicate wanted) {
  for (Incident* incident : Find(wanted)) {
    for (const Incident::Member& member : incident->members())
      changed_members_[&Edit(*incident)].insert(member.stream_id());
  }
}

}  // namespace summaryd
