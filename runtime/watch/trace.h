// What a framework's hooks saw of one training step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// A tensor that was not finite.
struct Sighting {
  uint32_t site = 0;  // From Watcher::Site().
  double unix_seconds = 0;
  Counts counts;
  double magnitude = 0;  // Of its finite values; NaN if that is not known.
  // The kinds of non-finite value that the module or the op was given.
  unsigned given = 0;
  // Those that it held when the watch began, or was filled with.
  unsigned from_start = 0;
  bool evaluating = false;
  Watched watched;
};

struct Trace {
  void NoteFinite(uint32_t site, double magnitude) {
    if (site >= magnitudes.size()) magnitudes.resize(site + 1, -1);
    magnitudes[site] = std::max(magnitudes[site], magnitude);
  }

  std::vector<double> magnitudes;   // By site. Negative where no finite tensor was seen.
  std::vector<Sighting> sightings;  // In execution order.
};

}  // namespace summaryd
