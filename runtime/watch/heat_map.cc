#include "runtime/watch/heat_map.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace summaryd {
namespace {

constexpr size_t kStepsBefore = 40;
constexpr uint64_t kStepsAfter = 8;
constexpr int kMaxOnsets = 20;  // Limits the detail that is stored for trouble that comes and goes.
constexpr uint64_t kMaxMerged = 100;
constexpr double kMaxMergedSeconds = 10;

}  // namespace

float Worse(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return std::isinf(a) || (a > b && !std::isinf(b)) ? a : b;
}

std::vector<Magnitudes> HeatMap::Add(int64_t step, double unix_seconds, std::vector<float> values,
                                     bool harmed) {
  Magnitudes row = {.step = step, .watch_id = watch_id_, .places = {}, .values = std::move(values)};
  std::vector<Magnitudes> rows;
  ++steps_;
  if (!std::exchange(was_harmed_, harmed) && harmed && onsets_ < kMaxOnsets) {
    ++onsets_;
    single_through_ = steps_ + kStepsAfter;
    // Store the recent steps again, one by one. Readers take the later of two rows for one step.
    rows = Finish();
    std::ranges::move(std::exchange(recent_, {}), std::back_inserter(rows));
  }
  if (!merged_) merged_ = row;
  merged_->step = step;
  merged_->values.resize(row.values.size(), -1);
  std::ranges::transform(merged_->values, row.values, merged_->values.begin(), Worse);
  const bool single = steps_ <= single_through_ || steps_ < 100;
  if (!single) recent_.push_back(std::move(row));
  if (recent_.size() > kStepsBefore) recent_.pop_front();
  ++merged_steps_;
  if (single || merged_steps_ >= std::min(steps_ / 50, kMaxMerged) ||
      unix_seconds > stored_unix_seconds_ + kMaxMergedSeconds) {
    stored_unix_seconds_ = unix_seconds;
    rows.push_back(std::move(Finish().front()));
  }
  return rows;
}

std::vector<Magnitudes> HeatMap::Finish() {
  std::vector<Magnitudes> rows;
  if (merged_) rows.push_back(*std::exchange(merged_, std::nullopt));
  merged_steps_ = 0;
  return rows;
}

}  // namespace summaryd
