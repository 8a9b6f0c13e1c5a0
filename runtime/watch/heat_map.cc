#include "runtime/watch/heat_map.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace summaryd {
namespace {

constexpr size_t kStepsBefore = 40;
constexpr uint64_t kStepsAfter = 8;
constexpr int kMaxOnsets = 20;  // Limits the detail that is stored for trouble that comes and goes.
constexpr uint64_t kMaxMerged = 100;
constexpr double kMaxMergedSeconds = 10;
constexpr uint64_t kRowsBetweenPlaces = 200;

}  // namespace

float Worse(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return std::isinf(a) || (a > b && !std::isinf(b)) ? a : b;
}

std::vector<float> HeatMap::ValuesOf(const Trace& trace, const Diagnosis& diagnosis) const {
  const auto narrow = [](double magnitude) {
    return std::isnan(magnitude)
               ? -1
               : static_cast<float>(std::min<double>(magnitude, std::numeric_limits<float>::max()));
  };
  std::vector<float> values(std::max(places_.size(), trace.magnitudes.size()), -1);
  std::ranges::transform(trace.magnitudes, values.begin(), narrow);
  for (size_t i = 0; i < trace.checks.size(); ++i) {
    const Check& check = trace.checks[i];
    float& value = values[check.site];
    if (diagnosis.harms[i] == Harm::kNone) {
      if (std::isfinite(value)) value = std::max(value, narrow(check.magnitude));
    } else if (!std::isnan(value)) {
      value = check.counts.pos_inf > 0 ? INFINITY : -INFINITY;
      if (check.counts.nan > 0) value = NAN;
    }
  }
  return values;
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
    if (merged_) rows.push_back(TakeMerged());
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
    rows.push_back(TakeMerged());
  }
  return WithPlaces(std::move(rows));
}

std::vector<Magnitudes> HeatMap::Finish() {
  std::vector<Magnitudes> rows;
  if (merged_) rows.push_back(TakeMerged());
  return WithPlaces(std::move(rows));
}

Magnitudes HeatMap::TakeMerged() {
  merged_steps_ = 0;
  return std::exchange(merged_, std::nullopt).value_or(Magnitudes());
}

// The places are repeated now and then, in case a full spool dropped the row that had them.
std::vector<Magnitudes> HeatMap::WithPlaces(std::vector<Magnitudes> rows) {
  for (Magnitudes& row : rows) {
    if (++rows_ % kRowsBetweenPlaces != 0 && places_stored_ == places_.size()) continue;
    places_stored_ = places_.size();
    row.places = places_;
  }
  return rows;
}

}  // namespace summaryd
