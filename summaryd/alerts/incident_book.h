#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Judges one run's findings and exits, and groups them into incidents; docs/alerts.md has the
// rules. Does no I/O and reads no clock. Not thread-safe. Pointers to incidents stay valid.
class IncidentBook {
 public:
  // A tensor that stayed finite for this many steps after the last trouble began has a
  // cause of its own. Otherwise one harmless NaN metric would hide every later alert.
  static constexpr uint64_t kSeparateCause = 100;

  // Takes in incidents from the run's journals, unless it knows them already.
  void Load(std::vector<v1::Incident> incidents);

  // A stream is live from here to its exit or Disconnect(). Returns the `lost` incident that this
  // resolves, if any.
  const v1::Incident* Connect(const v1::StreamHeader& stream);
  void Disconnect(uint64_t stream_id) { live_.erase(stream_id); }

  struct News {
    const v1::Incident* incident =
        nullptr;  // If the record opened, escalated, revised or resolved it.
    bool replayed = false;
  };
  // Takes a finding or an exit, in the order of the stream's urgent lane. A replay changes nothing,
  // and names the same incident.
  News Apply(const v1::StreamHeader& stream, const v1::Record& record);

  // The stream went away without an exit and has not come back. Returns the incident if it is new.
  const v1::Incident* Lose(const v1::StreamHeader& stream, int64_t step, double unix_seconds);

  // A post of the incident, as `sent` shows it, was tried. Unless `settled`, it will be again.
  void NotePost(const v1::Incident& sent, bool settled);

  // The incidents that changed since the last call, each with only its members that did.
  std::vector<v1::Incident> TakeChanges();
  // Makes the next TakeChanges() return the whole of each incident for which `wanted` holds.
  void Repeat(absl::FunctionRef<bool(const v1::Incident&)> wanted);
  bool has_changes() const { return !changed_.empty(); }

  const std::deque<v1::Incident>& incidents() const { return incidents_; }

 private:
  using Predicate = absl::FunctionRef<bool(const v1::Incident&)>;

  v1::Incident* OnBadValue(const v1::StreamHeader& stream, const v1::Record& record);
  v1::Incident* IncidentFor(const v1::StreamHeader& stream, const v1::Record& record);
  v1::Incident* OnRecovery(const v1::StreamHeader& stream, const v1::Record& record);
  v1::Incident* OnFailure(const v1::StreamHeader& stream, const v1::Record& record);
  void OnExit(const v1::StreamHeader& stream, const v1::Record& record);

  v1::Incident* Latest(Predicate matches);
  // The latest unresolved incident of the stream's attempt at the run that `matches`.
  v1::Incident* LatestOf(const v1::StreamHeader& stream, Predicate matches);
  bool Concerns(const v1::Incident& incident, const v1::StreamHeader& stream) const;
  v1::Incident& Open(const v1::StreamHeader& stream, uint64_t sequence, int64_t step,
                     double unix_seconds);
  // Notes a change to the incident and to the stream's part in it.
  v1::Incident::Member& Touch(v1::Incident& incident, uint64_t stream_id, uint64_t sequence = 0);

  std::deque<v1::Incident> incidents_;
  std::map<uint64_t, v1::StreamHeader> live_;
  std::map<v1::Incident*, std::set<uint64_t>> changed_;
};

}  // namespace summaryd
