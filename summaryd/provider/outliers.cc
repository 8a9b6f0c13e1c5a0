#include "summaryd/provider/outliers.h"

#include <algorithm>
#include <cmath>

namespace summaryd {
namespace {

constexpr size_t kLevelReach = 4;
constexpr size_t kBlock = 100;  // Stretches that share a threshold.
constexpr float kPeakSpreads = 15;
constexpr float kEvenFactor = 30;

// Reorders the values.
float Quantile(std::vector<float>& values, double share) {
  if (values.empty()) return 0;
  const auto at =
      values.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(values.size()));
  std::ranges::nth_element(values, at);
  return *at;
}

float ThresholdOf(std::span<const Deviation> block) {
  std::vector<float> evens;
  std::vector<float> peaks;
  for (const Deviation& one : block) {
    if (one.even >= 0) evens.push_back(one.even);
    if (one.peak >= 0) peaks.push_back(one.peak);
  }
  const float usual = Quantile(peaks, 0.5);
  for (float& peak : peaks) peak = std::abs(peak - usual);
  const float above_other_peaks = usual + std::max(usual, kPeakSpreads * Quantile(peaks, 0.5));
  // The second holds where most stretches have a spike.
  return std::min(above_other_peaks, kEvenFactor * Quantile(evens, 0.95));
}

}  // namespace

std::vector<float> LevelsOf(std::span<const float> values) {
  std::vector<float> levels(values.size());
  std::vector<float> near;
  for (size_t i = 0; i < values.size(); ++i) {
    near.clear();
    for (size_t j = i - std::min(i, kLevelReach); j <= i + kLevelReach && j < values.size(); ++j) {
      if (std::isfinite(values[j])) near.push_back(values[j]);
    }
    levels[i] = Quantile(near, 0.5);
  }
  return levels;
}

std::vector<size_t> FindSpikes(std::span<const Deviation> stretches) {
  std::vector<size_t> spikes;
  const size_t blocks = std::max<size_t>(stretches.size() / kBlock, 1);
  for (size_t block = 0; block < blocks; ++block) {
    const size_t begin = block * stretches.size() / blocks;
    const size_t end = (block + 1) * stretches.size() / blocks;
    const float threshold = ThresholdOf(stretches.subspan(begin, end - begin));
    for (size_t i = begin; i < end; ++i) {
      if (stretches[i].peak > threshold) spikes.push_back(i);
    }
  }
  return spikes;
}

}  // namespace summaryd
