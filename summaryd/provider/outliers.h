// Tells a chart's spikes from its noise.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace summaryd {

// For each value, the median of the finite ones near it, or else 0.
std::vector<float> LevelsOf(std::span<const float> values);

// How far two points of one stretch of a series are from its level. Negative if there is none.
struct Deviation {
  float even;  // A point taken at random.
  float peak;  // The furthest.
};

// The indexes of the stretches whose peak is a spike. Noise with a long tail must give next to
// none, since TensorBoard smooths the points that it gets.
std::vector<size_t> FindSpikes(std::span<const Deviation> stretches);

}  // namespace summaryd
