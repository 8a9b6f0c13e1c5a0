#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>

#include "absl/functional/function_ref.h"
#include "runtime/findings/spike_detector.h"

namespace summaryd {

// Tells whether a loss or a gradient norm is a spike. It chooses the values that its detector
// learns from; docs/watch.md has the rule.
class SpikeWindow {
 public:
  // A spike must also be `least_rise` times the median's size above the median.
  explicit SpikeWindow(double least_rise);

  std::optional<Spike> Test(double value) const;
  // Takes every value, spike or not.
  void Add(double value);

 private:
  // A spike that is kept from the detector, where it would hide the next spikes.
  struct Outlier {
    double value;
    uint64_t position;  // Among the values that are not 0.
  };

  void Learn(double value);
  // Learns the outliers that match, if there are at least `count` of them.
  void LearnIfMany(int count, absl::FunctionRef<bool(const Outlier&)> matches);

  SpikeDetector detector_;
  std::deque<Outlier> outliers_;
  uint64_t zeros_ = 0;
  uint64_t nonzeros_ = 0;
  double largest_ = 0;  // The largest magnitude that the detector has ever learned.
};

}  // namespace summaryd
