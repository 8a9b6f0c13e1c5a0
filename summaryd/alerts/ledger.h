#pragma once

#include <map>
#include <set>

#include "summaryd/alerts/incident_index.h"
#include "summaryd/alerts/verdict.h"

namespace summaryd {

// Opens one run's incidents, and knows which streams are live and which incidents concern them.
// The classes that judge each kind of trouble share it. Not thread-safe.
class Ledger {
 public:
  // `by_own_config` is as in Incident.
  explicit Ledger(bool by_own_config = false) : by_own_config_(by_own_config) {}

  IncidentIndex& index() { return index_; }
  const IncidentIndex& index() const { return index_; }

  void AddLive(const v1::StreamHeader& stream) { live_[stream.stream_id()] = stream; }
  void RemoveLive(uint64_t stream_id) { live_.erase(stream_id); }
  const std::map<uint64_t, v1::StreamHeader>& live() const { return live_; }

  // Whether the incident belongs to the stream's job, and overlapped with the stream.
  bool Concerns(const v1::Incident& incident, const v1::StreamHeader& stream) const;
  // Whether a stream that the incident concerns is live.
  bool IsLive(const v1::Incident& incident) const;
  // The latest unresolved incident in `list` that concerns the stream and `matches`.
  v1::Incident* LatestOpen(const IncidentIndex::List& list, const v1::StreamHeader& stream,
                           IncidentIndex::Predicate matches, size_t depth = SIZE_MAX) const;
  // The incident that asks the stream's job to end, if any.
  const v1::Incident* StopFor(const v1::StreamHeader& stream) const;

  v1::Incident& Open(const v1::StreamHeader& stream, Reason reason, uint64_t sequence, int64_t step,
                     double unix_seconds);
  // Applies a verdict, and returns whether that escalates the incident.
  bool ApplyVerdict(v1::Incident& incident, const Verdict& verdict);

  // Remembers which record had the news, in case it is sent again. Returns `news`, which may be
  // null.
  v1::Incident* Announce(v1::Incident* news, const v1::StreamHeader& stream, uint64_t position);
  v1::Incident* AnnouncedAt(const v1::StreamHeader& stream, uint64_t position) const;

  // The incidents that the job opens from now on are marked as historic, so nobody is told of them.
  void HoldAsHistory(uint64_t job_id) { historic_jobs_.insert(job_id); }
  // Ends HoldAsHistory(), and removes the mark from the incidents that still fire.
  void Release(uint64_t job_id);

 private:
  using List = IncidentIndex::List;

  bool by_own_config_;
  IncidentIndex index_;
  std::map<uint64_t, v1::StreamHeader> live_;
  std::set<uint64_t> historic_jobs_;
};

}  // namespace summaryd
