#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "summaryd/alerts/value_monitor.h"
#include "summaryd/alerts/verdict.h"

namespace summaryd {

// Judges one run's trouble by the rules, and groups it into incidents; docs/alerts.md says how.
// Does no I/O and reads no clock. Not thread-safe. Pointers to incidents stay valid.
//
// A method that returns an incident does so if it has news: it opened, escalated, was revised,
// resolved or came back.
class IncidentBook {
 public:
  // A tensor that stayed finite for this many steps after the last trouble began has a
  // cause of its own. Otherwise one harmless NaN metric would hide every later alert.
  static constexpr uint64_t kSeparateCause = 100;

  using Predicate = absl::FunctionRef<bool(const v1::Incident&)>;

  // Takes in incidents from the run's journals, unless it knows them already.
  void Load(std::vector<v1::Incident> incidents);

  // A stream is live from here to its exit or Disconnect(). That resolves a `lost` incident.
  const v1::Incident* Connect(const v1::StreamHeader& stream, double unix_seconds);
  void Disconnect(uint64_t stream_id) { live_.erase(stream_id); }

  struct News {
    const v1::Incident* incident = nullptr;
    bool replayed = false;
  };
  // Takes a finding or an exit, in the order of the stream's urgent lane. A replay changes nothing,
  // and names the same incident.
  News Apply(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // The same for the data lane. `sequence` is 0 where no record has a position.
  News Apply(const v1::StreamHeader& stream, const Breach& breach, uint64_t sequence,
             double unix_seconds);
  // The stream has exited. Its data may open incidents after that, so this can be repeated.
  void End(const v1::StreamHeader& stream, uint64_t sequence = 0);

  // The stream went away without an exit and has not come back.
  const v1::Incident* Lose(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                           Rules rules);
  // The stream's job has logged nothing for `quiet_seconds`, and then has logged again.
  const v1::Incident* FallQuiet(const v1::StreamHeader& stream, int64_t step, double unix_seconds,
                                double quiet_seconds, const Verdict& verdict);
  const v1::Incident* Hear(const v1::StreamHeader& stream, double unix_seconds);

  // As RunAlerts's.
  void HoldAsHistory(uint64_t job_id) { historic_jobs_.insert(job_id); }
  void Release(uint64_t job_id);

  // The incident that asks the stream's job to end, if any.
  const v1::Incident* StopFor(const v1::StreamHeader& stream);
  // Whether a stream of the incident's attempt is live.
  bool IsLive(const v1::Incident& incident) const;
  // The incident that waits for a tensor of the stream to recover, if any. `key` is as KeyOf().
  v1::Incident* HolderOf(const v1::StreamHeader& stream, Reason reason, uint64_t key);
  // Whether any does so for a bound or a spike.
  bool HoldsBreachOf(const v1::StreamHeader& stream);

  // Whoever changes an incident that these give must pass it through Edit().
  std::vector<v1::Incident*> Find(Predicate wanted);
  std::vector<v1::Incident*> Changed() {
    return Find([this](const v1::Incident& incident) { return changed_.contains(&incident); });
  }
  v1::Incident& Edit(v1::Incident& incident) {
    changed_[&incident];
    return incident;
  }

  // The incidents that changed since the last call, each with only its members that did.
  std::vector<v1::Incident> TakeChanges();
  // Makes the next TakeChanges() return the whole of each incident for which `wanted` holds.
  void Repeat(Predicate wanted);
  bool has_changes() const { return !changed_.empty(); }

  const std::deque<v1::Incident>& incidents() const { return incidents_; }

 private:
  using MemberPredicate = absl::FunctionRef<bool(const v1::Incident&, const v1::Incident::Member&)>;

  v1::Incident* OnBadValue(const v1::StreamHeader& stream, const v1::Record& record,
                           const Verdict& verdict);
  v1::Incident* IncidentFor(const v1::StreamHeader& stream, const v1::Record& record,
                            const Verdict& verdict);
  v1::Incident* OnFailure(const v1::StreamHeader& stream, const v1::Record& record, Rules rules);
  // `note` is called with the incident that takes it.
  v1::Incident* OnBreach(const v1::StreamHeader& stream, const Breach& breach, uint64_t key,
                         uint64_t position, double seen,
                         absl::FunctionRef<void(v1::Incident&)> note);
  // Has the incident wait for the tensor to recover. Returns it with its origin filled in.
  v1::Incident::Tensor Hold(v1::Incident& incident, const v1::StreamHeader& stream, uint64_t key,
                            v1::Incident::Tensor tensor, double unix_seconds);
  // `note` is called for each incident that held the tag.
  v1::Incident* Recover(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                        double unix_seconds, absl::FunctionRef<void(v1::Incident&)> note);
  static bool CanRelapse(const v1::Incident& incident, double unix_seconds);
  v1::Incident* RelapseOf(const v1::StreamHeader& stream, Reason reason, uint64_t key,
                          double unix_seconds);
  // Remembers which record had the news, for a replay. Returns `news`, which may be null.
  v1::Incident* Announce(v1::Incident* news, const v1::StreamHeader& stream, uint64_t position);
  v1::Incident* AnnouncedAt(const v1::StreamHeader& stream, uint64_t position);

  v1::Incident* Latest(Predicate matches);
  // The latest unresolved incident of the stream's attempt at the run that `matches`.
  v1::Incident* LatestOf(const v1::StreamHeader& stream, Predicate matches);
  // The latest that the stream is a member of.
  v1::Incident* LatestWith(const v1::StreamHeader& stream, MemberPredicate matches);
  bool Concerns(const v1::Incident& incident, const v1::StreamHeader& stream) const;
  v1::Incident& Open(const v1::StreamHeader& stream, uint64_t sequence, int64_t step,
                     double unix_seconds);
  // Notes a change to the incident and to the stream's part in it.
  v1::Incident::Member& Touch(v1::Incident& incident, uint64_t stream_id, uint64_t sequence = 0);

  std::deque<v1::Incident> incidents_;
  std::map<uint64_t, v1::StreamHeader> live_;
  std::set<uint64_t> historic_jobs_;
  std::map<const v1::Incident*, std::set<uint64_t>> changed_;
};

}  // namespace summaryd
