#pragma once

#include <map>
#include <optional>
#include <set>

#include "absl/functional/function_ref.h"
#include "summaryd/alerts/incident_index.h"
#include "summaryd/alerts/value_monitor.h"
#include "summaryd/alerts/verdict.h"

namespace summaryd {

// Judges one run's trouble by the rules, and groups it into incidents; docs/alerts.md says how.
// Does no I/O and reads no clock. Not thread-safe.
//
// A method that returns an incident does so if it has news: it opened, escalated, was revised,
// resolved or came back.
class IncidentBook {
 public:
  IncidentIndex& index() { return index_; }
  const IncidentIndex& index() const { return index_; }

  // Notes that a stream is live, until its exit or Disconnect(). This resolves a `lost` incident.
  const v1::Incident* Connect(const v1::StreamHeader& stream, double unix_seconds);
  void Disconnect(uint64_t stream_id) { live_.erase(stream_id); }

  struct News {
    const v1::Incident* incident = nullptr;
    bool replayed = false;
  };
  // Takes a finding or an exit, in the order of the stream's urgent lane. A record that is sent
  // again changes nothing, and returns the same incident.
  News Apply(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // Takes a breach of a bound or spike rule. `sequence` is that of the data lane, or 0 if there is
  // none.
  News Apply(const v1::StreamHeader& stream, const Breach& breach, uint64_t sequence,
             double unix_seconds);
  // The stream has exited. Its data may open incidents after that, so this can be repeated.
  void End(const v1::StreamHeader& stream, uint64_t sequence = 0);

  // The stream has ended with that normal exit, and all of its data has arrived.
  const v1::Incident* Finish(const v1::StreamHeader& stream, const v1::Record& exit,
                             std::span<const v1::Incident::Tensor> last_scalars, Rules rules);

  // The stream went away without an exit and has not come back.
  const v1::Incident* Lose(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                           Rules rules);
  // The stream's job has logged nothing for `quiet_seconds`.
  const v1::Incident* MarkQuiet(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                                double quiet_seconds, const Verdict& verdict);
  // The stream has logged something, which resolves a `quiet` incident.
  const v1::Incident* NoteActivity(const v1::StreamHeader& stream, double unix_seconds);

  // The incidents that the job opens from now on are marked as historic, so nobody is told of them.
  void HoldAsHistory(uint64_t job_id) { historic_jobs_.insert(job_id); }
  // Ends HoldAsHistory(), and removes the mark from the incidents that still fire.
  void Release(uint64_t job_id);

  // The incident that asks the stream's job to end, if any.
  const v1::Incident* StopFor(const v1::StreamHeader& stream) const;
  // Whether a stream that the incident concerns is live.
  bool IsLive(const v1::Incident& incident) const;
  // The incident that waits for a tensor of the stream to recover, if any. `key` is as KeyOf().
  v1::Incident* HolderOf(const v1::StreamHeader& stream, Reason reason, uint64_t key) const;
  // Whether any incident waits for a tag of the stream to recover from a bound or a spike.
  bool HoldsBreachOf(const v1::StreamHeader& stream) const;

 private:
  using List = IncidentIndex::List;
  using Predicate = IncidentIndex::Predicate;
  using OnIncident = absl::FunctionRef<void(v1::Incident&)>;

  v1::Incident* OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                           const Verdict& verdict);
  v1::Incident* IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                            const v1::Incident::Tensor& tensor, const Verdict& verdict) const;
  v1::Incident* OnFailure(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  v1::Incident* IncidentForFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                   Severity severity) const;
  // `note` is called with the incident that takes the breach.
  v1::Incident* OnBreach(const v1::StreamHeader& stream, const Breach& breach, uint64_t key,
                         uint64_t sequence, double seen, OnIncident note);
  v1::Incident* OnStall(const v1::StreamHeader& stream, const v1::Record& record, Reason reason,
                        Rules rules);
  v1::Incident* OnWatchedSpike(const v1::StreamHeader& stream, const v1::Record& record,
                               Rules rules);
  v1::Incident* OnUnchecked(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // Gives the incidents of spike rules what a watch saw of the same spike.
  void ShareSpikeEvidence(const v1::StreamHeader& stream);
  void CountSkips(const v1::StreamHeader& stream, const v1::Record& record);
  void AddSkips(v1::Incident& incident, uint64_t stream_id, uint64_t sequence, uint64_t count);
  // Has the incident wait for the tensor to recover.
  void Hold(v1::Incident& incident, uint64_t key, const v1::Incident::Tensor& tensor);
  // `note` is called for each incident that held the tensor.
  v1::Incident* Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                        double unix_seconds, OnIncident note);
  // The resolved incident that the tensor makes fire again, if any.
  v1::Incident* RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                          double unix_seconds) const;
  // Makes the incident fire. Returns whether it had resolved, and so begins anew with `tensor`.
  bool Activate(v1::Incident& incident, const v1::Incident::Tensor& tensor, int64_t step,
                double unix_seconds);
  // Takes on a verdict, and returns whether that escalates the incident.
  bool ApplyVerdict(v1::Incident& incident, const Verdict& verdict);
  void EndIfOver(v1::Incident& incident);

  // Remembers which record had the news, in case it is sent again. Returns `news`, which may be
  // null.
  v1::Incident* Announce(v1::Incident* news, const v1::StreamHeader& stream, uint64_t position);
  v1::Incident* AnnouncedAt(const v1::StreamHeader& stream, uint64_t position) const;

  // The latest unresolved incident in `list` that concerns the stream and `matches`.
  v1::Incident* LatestOpen(const List& list, const v1::StreamHeader& stream, Predicate matches,
                           size_t depth = SIZE_MAX) const;
  // The unresolved incident that `can_take` the tensor, and that the tensor went bad along with.
  v1::Incident* IncidentAlong(const v1::StreamHeader& stream, const v1::Incident::Tensor& tensor,
                              Predicate can_take) const;
  bool Concerns(const v1::Incident& incident, const v1::StreamHeader& stream) const;
  v1::Incident& Open(const v1::StreamHeader& stream, Reason reason, uint64_t sequence, int64_t step,
                     double unix_seconds);

  IncidentIndex index_;
  std::map<uint64_t, v1::StreamHeader> live_;
  std::set<uint64_t> historic_jobs_;
};

}  // namespace summaryd
