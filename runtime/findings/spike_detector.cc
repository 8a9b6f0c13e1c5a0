#include "runtime/findings/spike_detector.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace summaryd {

std::optional<Spike> SpikeDetector::Test(double value, double times) const {
  if (sorted_.size() < options_.warm_up || !std::isfinite(value)) return std::nullopt;
  if (!(value > median() ? options_.finds_rises : options_.finds_falls)) return std::nullopt;
  const auto is_within = [&](double spread) {
    return std::abs(value - median()) <= times * options_.factor * spread;
  };
  // Spread() sorts, so two lower bounds come first. Half of the values are at least as far from the
  // median as the nearer quartile is.
  if (is_within(options_.least_spread * std::abs(median())) ||
      is_within(std::min(median() - Quartile(-1), Quartile(1) - median())) || is_within(Spread())) {
    return std::nullopt;
  }
  return Spike{.value = value, .usual = median()};
}

void SpikeDetector::Add(double value) {
  if (window_.size() < options_.window) {
    window_.push_back(value);
  } else {
    sorted_.erase(std::ranges::lower_bound(sorted_, std::exchange(window_[oldest_], value)));
    if (++oldest_ == window_.size()) oldest_ = 0;
  }
  sorted_.insert(std::ranges::lower_bound(sorted_, value), value);
}

double SpikeDetector::Spread() const {
  std::vector<double> deviations = sorted_;
  double squares = 0;
  for (double& value : deviations) {
    value = std::abs(value - median());
    squares += value * value;
  }
  std::ranges::sort(deviations);
  const size_t count = deviations.size();
  // Each term estimates a standard deviation. The second serves values that are mostly at one level
  // and often at another, such as a count.
  return std::max(
      {1.4826 * deviations[count / 2], deviations[(count * 9 / 10) - 1] / 1.645,
       options_.counts_rare_values ? std::sqrt(squares / static_cast<double>(count)) : 0});
}

}  // namespace summaryd
