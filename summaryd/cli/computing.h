#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

#include "runtime/base/clock.h"

namespace summaryd::cli {

// Tells when a command and its descendants have been computing for a while. Time that they spend
// waiting does not count, and time in which they read many files, as imports do, counts little.
class ComputingTimer {
 public:
  // Call it about once a second.
  bool HasComputedLong(pid_t command);

  struct Usage {
    double cpu_seconds = 0;
    uint64_t reads = 0;
  };

 private:
  std::map<pid_t, Usage> usage_;
  Instant looked_at_ = Now();
  double seconds_ = 0;
};

}  // namespace summaryd::cli
