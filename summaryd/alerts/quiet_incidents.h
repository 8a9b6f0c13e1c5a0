#pragma once

#include "summaryd/alerts/ledger.h"

namespace summaryd {

// Opens and resolves the incidents of `quiet` rules. Not thread-safe.
class QuietIncidents {
 public:
  explicit QuietIncidents(Ledger& ledger) : ledger_(&ledger), index_(&ledger.index()) {}

  // The stream's job has logged nothing for `quiet_seconds`.
  const v1::Incident* MarkQuiet(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                                double quiet_seconds, const Verdict& verdict);
  // The stream has logged something, which resolves a `quiet` incident.
  const v1::Incident* NoteActivity(const v1::StreamHeader& stream, double unix_seconds);

 private:
  using List = IncidentIndex::List;

  Ledger* ledger_;
  IncidentIndex* index_;
};

}  // namespace summaryd
