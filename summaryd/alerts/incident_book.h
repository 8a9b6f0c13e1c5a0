#pragma once

#include "summaryd/alerts/job_incidents.h"
#include "summaryd/alerts/ledger.h"
#include "summaryd/alerts/quiet_incidents.h"
#include "summaryd/alerts/tensor_incidents.h"
#include "summaryd/alerts/watch_incidents.h"

namespace summaryd {

// Judges one run's trouble by the rules, and groups it into incidents; docs/alerts.md says how.
// It passes each record, once, to the part that judges its kind. Does no I/O and reads no clock.
// Not thread-safe.
class IncidentBook {
 public:
  explicit IncidentBook(bool by_own_config = false) : ledger_(by_own_config) {}
  // Its parts point to each other.
  IncidentBook(const IncidentBook&) = delete;
  IncidentBook& operator=(const IncidentBook&) = delete;

  IncidentIndex& index() { return ledger_.index(); }
  const IncidentIndex& index() const { return ledger_.index(); }
  Ledger& ledger() { return ledger_; }
  const Ledger& ledger() const { return ledger_; }
  const TensorIncidents& tensors() const { return tensors_; }
  JobIncidents& jobs() { return jobs_; }
  QuietIncidents& quiet() { return quiet_; }

  struct News {
    // Set if an incident opened, escalated, was revised, resolved or came back.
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

 private:
  // Takes a call of `alert`. All calls of a job with one text are one incident.
  v1::Incident* OnCustomAlert(const v1::StreamHeader& stream, const v1::Record& record,
                              Rules rules);

  Ledger ledger_;
  TensorIncidents tensors_{ledger_};
  WatchIncidents watches_{ledger_, tensors_};
  JobIncidents jobs_{ledger_};
  QuietIncidents quiet_{ledger_};
};

}  // namespace summaryd
