#pragma once

#include "summaryd/alerts/ledger.h"
#include "summaryd/alerts/tensor_incidents.h"

namespace summaryd {

// Judges what a watch reports besides bad values: stalls, spikes, skipped updates and lost checks.
// Not thread-safe. A method that returns an incident does so if it has news.
class WatchIncidents {
 public:
  WatchIncidents(Ledger& ledger, TensorIncidents& tensors)
      : ledger_(&ledger), index_(&ledger.index()), tensors_(&tensors) {}

  v1::Incident* OnStall(const v1::StreamHeader& stream, const v1::Record& record, Reason reason,
                        Rules rules);
  // Takes the news that a high share of the updates is skipped, or that the share has fallen.
  v1::Incident* OnSkipShare(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // A watch's spike is only recorded, so its incident is resolved from the start.
  v1::Incident* OnSpike(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  v1::Incident* OnUnchecked(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // Adds the skipped updates to the incidents of the watch that skipped them.
  void CountSkips(const v1::StreamHeader& stream, const v1::Record& record);
  // Gives the incidents of spike rules what a watch saw of the same spike.
  void ShareSpikeEvidence(const v1::StreamHeader& stream);

 private:
  using List = IncidentIndex::List;

  void AddSkips(v1::Incident& incident, uint64_t stream_id, uint64_t sequence, uint64_t count);

  Ledger* ledger_;
  IncidentIndex* index_;
  TensorIncidents* tensors_;
};

}  // namespace summaryd
