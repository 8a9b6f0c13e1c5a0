#pragma once

#include <span>

#include "summaryd/alerts/ledger.h"
#include "summaryd/alerts/resumptions.h"

namespace summaryd {

// Follows a job's life: its streams connect, are lost, are preempted, fail or finish.
// A method that returns an incident does so if it has news. An incident with no severity is
// dormant: it is in the journal, and no reader sees it. Not thread-safe.
class JobIncidents {
 public:
  explicit JobIncidents(Ledger& ledger)
      : ledger_(&ledger), index_(&ledger.index()), resumptions_(ledger) {}

  // Notes that a stream is live, until its exit or Disconnect(). This resolves its own `lost`
  // incident, and that of an earlier attempt.
  const v1::Incident* Connect(const v1::StreamHeader& stream, double unix_seconds);
  void Disconnect(uint64_t stream_id);

  // Takes a stream's exit, once.
  v1::Incident* OnExit(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // The stream has exited. Its data may open incidents after that, so this can be repeated.
  void End(const v1::StreamHeader& stream, uint64_t sequence = 0);
  // The stream has ended with that normal exit, and all of its data has arrived. If the exit
  // awaits a status, the incident is dormant until a later stream of the job has a plain exit.
  const v1::Incident* Finish(const v1::StreamHeader& stream, const v1::Record& exit,
                             std::span<const v1::Incident::Tensor> last_scalars, Rules rules);

  // The stream went away without an exit and has not come back.
  const v1::Incident* Lose(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                           Rules rules);

 private:
  using List = IncidentIndex::List;

  v1::Incident* IncidentForFailure(const v1::StreamHeader& stream, const v1::Record& record,
                                   Severity severity) const;
  v1::Incident* OnFailure(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  v1::Incident* OnPreemption(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  std::vector<std::string> StillFiring(const v1::StreamHeader& stream) const;
  void EndIfOver(v1::Incident& incident);

  Ledger* ledger_;
  IncidentIndex* index_;
  Resumptions resumptions_;
};

}  // namespace summaryd
