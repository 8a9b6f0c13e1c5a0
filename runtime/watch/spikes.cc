#include "runtime/watch/spikes.h"

#include <algorithm>
#include <cmath>

namespace summaryd {
namespace {

constexpr size_t kWindow = 128;
constexpr size_t kWarmUp = 32;
constexpr double kDeviations = 6;
// A smaller spike joins the mean and the deviation, which so adapt to values with a long tail.
constexpr double kOutlierMargins = 2;
// This many outliers among the last kWarmUp values are a new level.
constexpr int kLasting = 16;

}  // namespace

std::optional<Spike> SpikeWindow::Test(double value) const {
  if (entries_.size() < kWarmUp || !std::isfinite(value) || value - mean_ <= margin_)
    return std::nullopt;
  return Spike{.value = value, .usual = mean_};
}

void SpikeWindow::Add(double value) {
  if (!std::isfinite(value)) return;
  const bool is_outlier = Test(value) && value - mean_ > kOutlierMargins * margin_;
  entries_.push_back({.value = value, .is_outlier = is_outlier});
  if (entries_.size() > kWindow) entries_.pop_front();
  if (is_outlier) {
    const auto recent = std::ranges::subrange(entries_.end() - kWarmUp, entries_.end());
    if (std::ranges::count(recent, true, &Entry::is_outlier) < kLasting) return;
    for (Entry& entry : recent) entry.is_outlier = false;
  }
  double count = 0;
  double squares = 0;
  mean_ = 0;
  for (const Entry& entry : entries_) {
    if (entry.is_outlier) continue;
    const double distance = entry.value - mean_;
    mean_ += distance / ++count;
    squares += distance * (entry.value - mean_);
  }
  margin_ = std::max(kDeviations * std::sqrt(squares / count), least_rise_ * std::abs(mean_));
}

}  // namespace summaryd
