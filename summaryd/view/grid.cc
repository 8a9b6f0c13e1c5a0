#include "summaryd/view/grid.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/watch/heat_map.h"

namespace summaryd {
namespace {

constexpr size_t kMaxRows = 5000;
constexpr size_t kMaxColumns = 2000;
constexpr double kMergedColumns = 400;
constexpr size_t kBefore = 40;
constexpr size_t kAfter = 8;
constexpr int kMaxOnsets = 15;
constexpr size_t kLatest = 100;

bool IsBad(float value) { return !std::isfinite(value); }

double Span(int64_t first, int64_t last) {
  return static_cast<double>(last) - static_cast<double>(first);
}

Json ToJson(float value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "+inf" : "-inf";
  if (value < 0) return nullptr;
  // Three digits keep the answer short.
  const double unit = value == 0 ? 1 : std::pow(10, std::floor(std::log10(value)) - 2);
  return unit < 1 ? std::round(value / unit) / std::round(1 / unit)
                  : std::round(value / unit) * unit;
}

}  // namespace

size_t Grid::Row(std::string_view name) {
  const absl::string_view key(name.data(), name.size());
  if (const auto known = rows_.find(key); known != rows_.end()) return known->second;
  if (names_.size() == kMaxRows) return kMaxRows;
  names_.emplace_back(name);
  return rows_[key] = names_.size() - 1;
}

void Grid::Put(size_t row, int64_t step, float value) {
  if (row >= names_.size() || value == -1) return;
  auto column = columns_.lower_bound(step);
  if (column == columns_.end() || column->second.first_step > step)
    column = columns_.emplace_hint(column, step, Column{.first_step = step, .values = {}});
  std::vector<float>& values = column->second.values;
  if (values.size() <= row) values.resize(names_.size(), -1);
  // A step comes again after a resume, or in a row with finer detail. A bad value is never
  // overwritten.
  const bool replaces = column->first == column->second.first_step && !IsBad(values[row]);
  values[row] = replaces ? value : Worse(values[row], value);
  if (columns_.size() > kMaxColumns) Compact();
}

void Grid::Absorb(Column& into, const Column& other) {
  into.first_step = std::min(into.first_step, other.first_step);
  into.values.resize(std::max(into.values.size(), other.values.size()), -1);
  std::ranges::transform(other.values, into.values, into.values.begin(), Worse);
}

void Grid::Compact() {
  std::vector<bool> kept(columns_.size());
  size_t index = 0;
  int onsets = 0;
  ptrdiff_t bad_before = 0;
  for (const auto& [step, column] : columns_) {
    const ptrdiff_t bad = std::ranges::count_if(column.values, IsBad);
    if (bad > std::exchange(bad_before, bad) && onsets < kMaxOnsets && !kept[index]) {
      ++onsets;
      std::fill(kept.begin() + (index - std::min(index, kBefore)),
                kept.begin() + std::min(index + kAfter, kept.size()), true);
    }
    ++index;
  }
  // Mark the latest columns last, or an onset among them would seem to have its earlier steps kept
  // already.
  std::fill(kept.end() - kLatest, kept.end(), true);
  const double width =
      Span(columns_.begin()->second.first_step, columns_.rbegin()->first) / kMergedColumns;
  index = 0;
  for (auto column = columns_.begin(); std::next(column) != columns_.end(); ++index) {
    const auto next = std::next(column);
    if (!kept[index] && !kept[index + 1] && Span(column->second.first_step, next->first) <= width) {
      Absorb(next->second, column->second);
      columns_.erase(column);
    }
    column = next;
  }
}

Json Grid::View(size_t most, std::optional<int64_t> around) const {
  auto begin = columns_.begin();
  auto end = columns_.end();
  if (around) {
    begin = end = columns_.lower_bound(*around);
    for (size_t i = 0; i < kBefore && begin != columns_.begin(); ++i) --begin;
    for (size_t i = 0; i < kAfter && end != columns_.end(); ++i) ++end;
  }
  // Columns of equal spans, or else the many around an onset would crowd out the rest of the run.
  const bool merges = std::cmp_greater(std::distance(begin, end), most);
  const double width =
      merges ? (Span(begin->first, std::prev(end)->first) + 1) / static_cast<double>(most) : 0;
  std::map<double, std::pair<int64_t, Column>> shown;
  for (auto column = begin; column != end; ++column) {
    const double place = merges ? std::floor(Span(begin->first, column->first) / width)
                                : static_cast<double>(shown.size());
    auto& [last_step, merged] = shown.try_emplace(place, 0, column->second).first->second;
    Absorb(merged, column->second);
    last_step = column->first;
  }
  Json steps = Json::array();
  for (const auto& [place, column] : shown)
    steps.push_back({column.second.first_step, column.first});
  Json rows = Json::array();
  for (size_t row = 0; row < names_.size(); ++row) {
    Json values = Json::array();
    for (const auto& [place, column] : shown)
      values.push_back(ToJson(row < column.second.values.size() ? column.second.values[row] : -1));
    if (!std::ranges::all_of(values, &Json::is_null))
      rows.push_back({{"name", names_[row]}, {"values", std::move(values)}});
  }
  return {{"steps", std::move(steps)}, {"rows", std::move(rows)}};
}

}  // namespace summaryd
