#pragma once

#include "absl/functional/function_ref.h"
#include "summaryd/alerts/ledger.h"
#include "summaryd/alerts/value_monitor.h"

namespace summaryd {

// Groups the tensors that go bad into incidents, and resolves an incident when its tensors have
// recovered. Not thread-safe. A method that takes in trouble or a recovery returns the incident if
// that is news, and else null.
class TensorIncidents {
 public:
  using OnIncident = absl::FunctionRef<void(v1::Incident&)>;

  explicit TensorIncidents(Ledger& ledger) : ledger_(&ledger), index_(&ledger.index()) {}

  // Takes a finding of NaN or Inf.
  v1::Incident* OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                           const Verdict& verdict);
  // `note` is called with the incident that takes the breach.
  v1::Incident* OnBreach(const v1::StreamHeader& stream, const Breach& breach, uint64_t key,
                         uint64_t sequence, double seen, OnIncident note);
  // `note` is called for each incident that held the tensor.
  v1::Incident* Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                        double unix_seconds, OnIncident note);

  // The incident that waits for a tensor of the stream to recover, if any. `key` is as KeyOf().
  v1::Incident* HolderOf(const v1::StreamHeader& stream, Reason reason, uint64_t key) const;
  // Whether any incident waits for a tag of the stream to recover from a bound or a spike.
  bool HoldsBreachOf(const v1::StreamHeader& stream) const;

 private:
  using List = IncidentIndex::List;
  using Predicate = IncidentIndex::Predicate;

  // Marks the incidents of the tensor's earlier trouble as superseded. Returns whether the tensor
  // must leave the incident that holds it.
  bool Supersede(Reason reason, uint64_t key, const v1::Incident::Tensor& tensor,
                 const Episode& episode);
  // Keeps the incident's `flapping` up to date.
  void NoteEpisode(v1::Incident& incident, uint64_t key, const v1::Incident::Tensor& tensor,
                   const Episode& episode);
  v1::Incident* IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                            v1::Incident* holder, const v1::Incident::Tensor& tensor,
                            const Verdict& verdict) const;
  // The unresolved incident that `can_take` the tensor, and that the tensor went bad along with.
  v1::Incident* IncidentAlong(const v1::StreamHeader& stream, uint64_t key,
                              const v1::Incident::Tensor& tensor, Predicate can_take) const;
  // The earliest incident that `fits` a late rank's tensor, although another rank has left that
  // incident behind and gone on to its next fold.
  v1::Incident* IncidentLeftBehind(const v1::StreamHeader& stream,
                                   const v1::Incident::Tensor& tensor, Predicate fits) const;
  // The resolved incident that the tensor makes fire again, if any.
  v1::Incident* RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                          double unix_seconds) const;
  // Has the incident wait for the tensor to recover.
  void Hold(v1::Incident& incident, uint64_t key, const v1::Incident::Tensor& tensor);
  // Makes the incident fire. Returns whether it had resolved, and so begins anew with `tensor`.
  bool Activate(v1::Incident& incident, const v1::Incident::Tensor& tensor, int64_t step,
                double unix_seconds);

  Ledger* ledger_;
  IncidentIndex* index_;
};

}  // namespace summaryd
