#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "runtime/base/clock.h"
#include "summaryd/alerts/ledger.h"

namespace summaryd {

// Finds out whether a later attempt has resumed the run of a stream that went away. A job that ran
// side by side with that stream is no such attempt. Not thread-safe.
class Resumptions {
 public:
  explicit Resumptions(const Ledger& ledger) : ledger_(&ledger) {}

  // Call this once the stream is live in the ledger.
  void Connect(const v1::StreamHeader& stream);
  // Call this while the stream is still live in the ledger, unless it has exited.
  void Disconnect(uint64_t stream_id);

  // Returns the host of the attempt that has taken over from `gone`, and forgets `gone`.
  std::optional<std::string> TakeSuccessorOf(const v1::StreamHeader& gone);
  // Whether the live `stream` belongs to an attempt after the one that the incident reports lost.
  bool Settles(const v1::StreamHeader& stream, const v1::Incident& lost) const;

 private:
  struct Departure {
    v1::StreamHeader header;
    double unix_seconds = 0;
    std::optional<std::string> resumed_on;
  };

  bool Resumes(const v1::StreamHeader& stream, const Departure& gone) const;
  void FindSuccessor(Departure& gone) const;

  const Ledger* ledger_;
  std::map<uint64_t, Departure> departures_;
  // A stream that an earlier daemon served was gone by then.
  double created_unix_seconds_ = UnixSeconds();
};

}  // namespace summaryd
