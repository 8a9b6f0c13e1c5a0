#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// Keeps a window of recent values, and tells whether a new value lies far from their median. Both
// the `spike` rules and the watch use it. Not thread-safe.
class SpikeDetector {
 public:
  struct Options {
    double factor = 0;        // How many spreads from the median make a spike.
    size_t window = 0;        // How many of the latest values count.
    size_t warm_up = 0;       // With fewer values than this, nothing is a spike. At least 2.
    double least_spread = 0;  // As a share of the median.
    bool finds_rises = true;
    bool finds_falls = false;
    // The spread comes from medians, so that spikes in the window do not widen it. A caller that
    // keeps spikes out of the window can set this, and rare values then widen it too.
    bool counts_rare_values = false;
  };

  explicit SpikeDetector(const Options& options) : options_(options) {}

  // With `times`, the value must be that many times as far out as a spike.
  std::optional<Spike> Test(double value, double times = 1) const;
  // `value` must be finite.
  void Add(double value);

  size_t size() const { return sorted_.size(); }
  // These two need a window that is not empty.
  double median() const { return sorted_[sorted_.size() / 2]; }
  // Whether the middle half of the values are all equal.
  bool is_flat() const { return Quartile(-1) == Quartile(1); }

 private:
  // The lower quartile for -1, and the upper one for 1.
  double Quartile(int side) const {
    const size_t middle = sorted_.size() / 2;
    return sorted_[side < 0 ? middle - (middle / 2) : middle + (middle / 2)];
  }
  double Spread() const;

  Options options_;
  std::vector<double> window_;  // A ring.
  size_t oldest_ = 0;
  std::vector<double> sorted_;  // The same values.
};

}  // namespace summaryd
