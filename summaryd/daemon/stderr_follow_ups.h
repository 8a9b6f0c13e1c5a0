#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "summaryd/alerts/ledger.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// Names on the trainer's stderr the tensors that joined an incident after its alert line, at the
// pace at which receivers get follow-ups. Reads no clock. Not thread-safe.
class StderrFollowUps {
 public:
  // Looks at the ledger's changed incidents, and at those whose time has come. With `all`, it looks
  // at every incident that is waiting, as when a stream has ended.
  void Review(const Ledger& ledger, double now_unix_seconds, bool all);

  // When Review() next has something to do.
  std::optional<double> next_due() const {
    return waiting_.empty() ? std::nullopt : std::optional(waiting_.begin()->first);
  }

  std::vector<v1::Notice> Take(uint64_t job_id);

 private:
  struct State {
    v1::Incident::Delivery told;
    double opened_unix_seconds = 0;
    double due_unix_seconds = 0;
  };

  void ReviewIncident(const v1::Incident& incident, bool live, double now_unix_seconds);

  std::map<const v1::Incident*, State> states_;
  std::set<std::pair<double, const v1::Incident*>> waiting_;
  std::map<uint64_t, std::vector<v1::Notice>> lines_;  // By job.
};

}  // namespace summaryd
