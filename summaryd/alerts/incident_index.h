#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Holds one run's incidents, finds them without a scan, and keeps track of their changes for the
// journal. Not thread-safe. Pointers to incidents stay valid.
class IncidentIndex {
 public:
  using Predicate = absl::FunctionRef<bool(const v1::Incident&)>;

  // Names a list of incidents, oldest first. A list may hold an incident that no longer fits it.
  struct List {
    static List OfJob(uint64_t job_id) { return {{0, job_id, 0}}; }
    static List WithStop(uint64_t job_id) { return {{1, job_id, 0}}; }
    static List WithReason(uint64_t job_id, v1::Incident::Reason reason) {
      return {{2, job_id, reason}};
    }
    // The incidents that have a tensor of that series; see SeriesOf().
    static List WithSeries(uint64_t job_id, uint64_t series) { return {{3, job_id, series}}; }
    static List WithMember(uint64_t stream_id) { return {{4, stream_id, 0}}; }
    // The incidents that wait, or once waited, for that tensor to recover; see KeyOf().
    static List WithTensor(uint64_t stream_id, uint64_t key) { return {{5, stream_id, key}}; }
    // The incident for which that record was news.
    static List AnnouncedBy(uint64_t stream_id, uint64_t position) {
      return {{6, stream_id, position}};
    }
    // The incidents that a watch of that number has contributed to, in any of the job's processes.
    static List WithWatch(uint64_t job_id, uint32_t watch) { return {{7, job_id, watch}}; }

    std::tuple<int, uint64_t, uint64_t> key;
  };

  // Takes a new incident, or one from a journal, and adds it to the lists that it fits.
  v1::Incident& Add(v1::Incident incident);
  // The same for a later revision of `known`.
  void Replace(v1::Incident& known, v1::Incident later);
  // Adds the incident to the end of the list, or moves it there.
  void AddTo(const List& list, v1::Incident& incident);

  std::span<v1::Incident* const> All(const List& list) const;
  // The latest that `matches`, among the list's last `depth`.
  v1::Incident* Latest(const List& list, Predicate matches, size_t depth = SIZE_MAX) const;
  const std::deque<v1::Incident>& incidents() const { return incidents_; }
  std::vector<v1::Incident*> Find(Predicate wanted);

  // Whoever changes an incident must pass it through one of these four.
  v1::Incident& Edit(v1::Incident& incident);
  // Adds the stream to the members if need be. `sequence` is a record of its urgent lane.
  v1::Incident::Member& EditMember(v1::Incident& incident, uint64_t stream_id,
                                   uint64_t sequence = 0);
  void NoteDataApplied(v1::Incident& incident, uint64_t stream_id, uint64_t sequence);
  // Notes that a watch of the stream has contributed. A `watch` of 0 is none.
  void AddWatch(v1::Incident& incident, uint64_t stream_id, uint32_t watch);

  // Whether an incident has taken in that record, or a later one of its lane.
  bool IsApplied(uint64_t stream_id, uint64_t sequence) const;
  bool IsDataApplied(uint64_t stream_id, v1::Incident::Reason reason, uint64_t sequence) const;

  const std::vector<v1::Incident*>& changed() const { return changed_; }
  // The incidents that changed since the last call, each with only those members that changed.
  std::vector<v1::Incident> TakeChanges();
  // Makes the next TakeChanges() return the whole of each incident that is `wanted`.
  void Repeat(Predicate wanted);

 private:
  void AddToLists(v1::Incident& added);
  void NoteApplied(const v1::Incident& incident, const v1::Incident::Member& member);

  std::deque<v1::Incident> incidents_;
  absl::flat_hash_map<decltype(List::key), std::vector<v1::Incident*>> lists_;
  absl::flat_hash_map<uint64_t, uint64_t> applied_;                       // By stream.
  absl::flat_hash_map<std::pair<uint64_t, int>, uint64_t> data_applied_;  // By stream and reason.
  std::vector<v1::Incident*> changed_;
  absl::flat_hash_map<const v1::Incident*, std::set<uint64_t>> changed_members_;
};

}  // namespace summaryd
