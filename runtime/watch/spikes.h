#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/findings/spike_detector.h"
#include "runtime/watch/ended_step.h"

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

// Follows the loss and the gradient norm of each optimizer, and decides which spikes to report.
class SpikeReporter {
 public:
  // Whether Follow() would take those sizes for a spike.
  bool IsSpike(size_t optimizer, const UpdateSizes& sizes) const;
  // Whether one of the last few steps was a spike.
  bool is_spiking() const { return steps_since_spike_ < kSpikeSteps; }

  // Takes a step that did no damage. Returns a finding, with no lead-up, for a spike to report.
  std::optional<TaggedFinding> Follow(const EndedStep& step, SaveEvidence save_evidence);

 private:
  // Spikes that are closer together than this are reported as one.
  static constexpr int kSpikeSteps = 10;

  struct Windows {
    SpikeWindow loss{/*least_rise=*/0.1};
    SpikeWindow gradient_norm{/*least_rise=*/2};
  };

  std::vector<Windows> windows_;  // By optimizer.
  int steps_since_spike_ = kSpikeSteps;
  uint64_t spikes_reported_ = 0;
  uint64_t reported_in_a_row_ = 0;
  double spike_reported_unix_seconds_ = 0;
  double highest_spike_ = 0;  // As a multiple of its usual value.
};

}  // namespace summaryd
