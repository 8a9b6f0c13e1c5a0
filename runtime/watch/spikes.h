#pragma once

#include <cstddef>
#include <deque>
#include <optional>

#include "runtime/findings/finding.h"

namespace summaryd {

// Tells whether a loss or a gradient norm is far above its recent values. docs/watch.md has the
// rule.
class SpikeWindow {
 public:
  // A spike must also be `least_rise` times the mean's size above the mean.
  explicit SpikeWindow(double least_rise) : least_rise_(least_rise) {}

  std::optional<Spike> Test(double value) const;
  // Takes every finite value, spike or not.
  void Add(double value);

 private:
  struct Entry {
    double value;
    bool is_outlier;  // It would hide the next spikes, so it counts only if such values persist.
  };

  double least_rise_;
  std::deque<Entry> entries_;
  double mean_ = 0;
  double margin_ = 0;  // Of a spike, above the mean.
};

}  // namespace summaryd
