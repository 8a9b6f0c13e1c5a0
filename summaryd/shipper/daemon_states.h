#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/base/clock.h"

namespace summaryd {

// What the streams that go to one daemon have learned of it.
struct DaemonState {
  Instant last_progress;
  // While the daemon cannot be reached, one ended stream keeps trying, and the other ended streams
  // are parked. This is the id of that one stream, or 0.
  uint64_t probing_stream = 0;
  bool is_remembered = false;
};

// The state of each daemon that a Shipper delivers to. Not thread-safe.
class DaemonStates {
 public:
  // The reference stays valid.
  DaemonState& Of(const std::string& address, const std::string& credentials_path) {
    return states_[{address, credentials_path}];
  }

  // The daemon has answered, or its probing stream is gone, so its parked streams must try again.
  void EndProbe(DaemonState& state) {
    if (std::exchange(state.probing_stream, 0) != 0) ++probes_ended_;
  }
  uint64_t probes_ended() const { return probes_ended_; }

 private:
  std::map<std::pair<std::string, std::string>, DaemonState> states_;
  uint64_t probes_ended_ = 0;
};

}  // namespace summaryd
