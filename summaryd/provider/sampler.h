// Keeps a bounded sample of a series, from which no NaN, Inf or spike goes missing.
// docs/dashboards.md has the rule.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "summaryd/provider/outliers.h"

namespace summaryd {

// Spreads numbers evenly over 32 bits. A sample at fixed distances would beat against a series that
// has a period.
inline uint64_t Scatter(uint64_t number) {
  number = (number + 1) * 0x9E3779B97F4A7C15U;
  return ((number ^ (number >> 32U)) * 0xD6E8FEB86659FD93U) >> 32U;
}

// A Point has a `step` and a float `value`. The series is cut into cells of `stride_` points. Each
// keeps one point at random, the point that is furthest from that, and its first NaN and first Inf.
// When there are too many cells, pairs of them are merged.
template <typename Point>
class Sampler {
 public:
  // Keeps enough of the series for a sample of about `points` points.
  explicit Sampler(size_t points) : capacity_(((points * 3 / 4) + 1) * 2) {}

  // As in TensorBoard, a point removes those at its step and beyond. Returns false if what is left
  // is too thin, so that the series should be added again without the removed points.
  bool Add(const Point& point) {
    bool is_dense = true;
    if (last_ && point.step > last_->step) {
      Commit(*last_);
    } else if (first_ && point.step <= committed_step_) {
      is_dense = RemoveFrom(point.step);
    }
    last_ = point;
    return is_dense;
  }

  const std::optional<Point>& last() const { return last_; }

  // At most `most` points, in the order of their steps.
  std::vector<Point> Sample(size_t most) const {
    std::vector<Cell> cells = cells_;
    if (open_.count > 0) cells.push_back(open_.Closed());
    std::map<int64_t, Point> chosen;
    const auto choose = [&](const std::optional<Point>& point) {
      if (point && chosen.size() < most) chosen.emplace(point->step, *point);
    };
    choose(last_);
    if (const auto nan = std::ranges::find(bad_, Kind::kNan, &Exception::kind); nan != bad_.end())
      choose(nan->point);
    if (!bad_.empty()) choose(bad_.front().point);
    choose(first_);
    if (stride_ == 1 && cells.size() < most) {
      for (const Cell& cell : cells) choose(cell.even);
    } else if (chosen.size() < most) {
      for (const Exception& one : Exceptions(cells, most, (most - chosen.size()) / 2))
        choose(one.point);
      const size_t count = std::min(cells.size(), most - chosen.size());
      for (size_t i = 0; i < count; ++i) choose(EvenOf(cells, i, count));
    }
    std::vector<Point> points;
    points.reserve(chosen.size());
    for (const auto& [step, point] : chosen) points.push_back(point);
    return points;
  }

 private:
  enum class Kind : uint8_t { kNan, kInf, kSpike };
  struct Exception {
    size_t cell;
    Kind kind;
    Point point;
    float size = 0;  // Of a spike.
  };
  struct Cell {
    void Consider(const Point& point) {
      const float level = std::isfinite(even.value) ? even.value : 0;
      if (Distance(point.value, level) > Distance(extreme.value, level)) extreme = point;
    }
    Point even;
    Point extreme;
  };
  struct OpenCell {
    Cell Closed() const {
      Cell cell = {even, low};
      cell.Consider(high);
      return cell;
    }
    uint64_t count = 0;
    uint64_t even_index = 0;
    Point first, even, low, high;
  };

  static float Distance(float value, float level) {
    return std::isfinite(value) ? std::abs(value - level) : -1;
  }
  static Kind KindOf(const Point& point) {
    if (std::isfinite(point.value)) return Kind::kSpike;
    return std::isnan(point.value) ? Kind::kNan : Kind::kInf;
  }
  // Where the stretch `index` of `count` begins.
  static size_t BeginOf(const std::vector<Cell>& cells, size_t index, size_t count) {
    return ((index * cells.size()) + count - 1) / count;
  }
  static const Point& EvenOf(const std::vector<Cell>& cells, size_t index, size_t count) {
    const size_t begin = BeginOf(cells, index, count);
    return cells[begin + (Scatter(index) % (BeginOf(cells, index + 1, count) - begin))].even;
  }

  void Commit(const Point& point) {
    if (!first_) first_ = point;
    committed_step_ = point.step;
    if (open_.count == 0) {
      open_ = {0, Scatter(cells_.size() + stride_) & (stride_ - 1), point, point, point, point};
    }
    if (open_.count == open_.even_index) open_.even = point;
    if (!std::isfinite(point.value)) {
      NoteBad({cells_.size(), KindOf(point), point});
    } else if (!std::isfinite(open_.low.value)) {
      open_.low = open_.high = point;
    } else if (point.value < open_.low.value) {
      open_.low = point;
    } else if (point.value > open_.high.value) {
      open_.high = point;
    }
    if (++open_.count < stride_) return;
    cells_.push_back(open_.Closed());
    open_.count = 0;
    if (cells_.size() == capacity_) MergePairs();
  }

  void NoteBad(const Exception& bad) {
    for (auto other = bad_.rbegin(); other != bad_.rend() && other->cell >= bad.cell; ++other) {
      if (other->kind == bad.kind) return;
    }
    bad_.push_back(bad);
  }

  void MergePairs() {
    stride_ *= 2;
    for (size_t i = 0; i < capacity_ / 2; ++i) {
      const uint64_t coin = Scatter((stride_ * capacity_) + i) & 1U;
      const Cell dropped = cells_[(2 * i) + 1 - coin];
      cells_[i] = cells_[(2 * i) + coin];
      cells_[i].Consider(dropped.even);
      cells_[i].Consider(dropped.extreme);
    }
    cells_.resize(capacity_ / 2);
    for (Exception& bad : std::exchange(bad_, {})) {
      bad.cell /= 2;
      NoteBad(bad);
    }
  }

  bool RemoveFrom(int64_t step) {
    committed_step_ = step - (step > INT64_MIN ? 1 : 0);
    std::erase_if(bad_, [&](const Exception& bad) { return bad.point.step >= step; });
    if (open_.count > 0 && open_.first.step < step) {
      for (Point* point : {&open_.even, &open_.low, &open_.high}) {
        if (point->step >= step) *point = open_.first;
      }
      return true;
    }
    open_.count = 0;
    std::optional<Point> spared;
    for (; !cells_.empty() && cells_.back().even.step >= step; cells_.pop_back()) {
      if (cells_.back().extreme.step < step) spared = cells_.back().extreme;
    }
    if (!cells_.empty()) {
      if (cells_.back().extreme.step >= step) cells_.back().extreme = cells_.back().even;
      if (spared) cells_.back().Consider(*spared);
    }
    if (first_ && step <= first_->step) {
      first_.reset();
      stride_ = 1;
    }
    return stride_ == 1 || cells_.size() >= capacity_ / 2;
  }

  // Cuts the cells into `stretches`, and returns the NaN, Inf and spike points of each stretch. If
  // that gives more than `most` points, it uses longer stretches.
  std::vector<Exception> Exceptions(const std::vector<Cell>& cells, size_t stretches,
                                    size_t most) const {
    std::vector<Exception> all = Spikes(cells, std::min(stretches, cells.size()));
    // The even points show a long run of bad values by themselves.
    const size_t reach = (2 * cells.size() / stretches) + 2;
    for (const Exception& bad : bad_) {
      const auto is_alike = [&](const Cell& cell) { return KindOf(cell.even) == bad.kind; };
      if (bad.cell < reach || bad.cell >= cells.size() ||
          !std::all_of(cells.begin() + (bad.cell - reach), cells.begin() + bad.cell + 1, is_alike))
        all.push_back(bad);
    }
    for (size_t count = cells.size(); all.size() > most && count > 0; count = count * 7 / 8) {
      std::map<std::pair<size_t, Kind>, Exception> best;
      for (const Exception& one : all) {
        Exception& kept =
            best.try_emplace({one.cell * count / cells.size(), one.kind}, one).first->second;
        if (one.size > kept.size) kept = one;
      }
      if (best.size() > most && count > 1) continue;
      all.clear();
      for (const auto& [place, one] : best) all.push_back(one);
    }
    return all;
  }

  static std::vector<Exception> Spikes(const std::vector<Cell>& cells, size_t count) {
    std::vector<float> evens(count);
    for (size_t i = 0; i < count; ++i) evens[i] = EvenOf(cells, i, count).value;
    const std::vector<float> levels = LevelsOf(evens);
    std::vector<Exception> peaks(count, {0, Kind::kSpike, {}, -1});
    std::vector<Deviation> deviations(count);
    for (size_t i = 0; i < count; ++i) {
      for (size_t cell = BeginOf(cells, i, count); cell < BeginOf(cells, i + 1, count); ++cell) {
        for (const Point& point : {cells[cell].even, cells[cell].extreme}) {
          if (const float size = Distance(point.value, levels[i]); size > peaks[i].size)
            peaks[i] = {cell, Kind::kSpike, point, size};
        }
      }
      deviations[i] = {.even = Distance(evens[i], levels[i]), .peak = peaks[i].size};
    }
    std::vector<Exception> spikes;
    for (const size_t i : FindSpikes(deviations)) spikes.push_back(peaks[i]);
    return spikes;
  }

  std::optional<Point> last_;  // It is in no cell yet, since the next point may replace it.
  int64_t committed_step_ = 0;
  uint64_t stride_ = 1;
  OpenCell open_{};
  std::optional<Point> first_;
  size_t capacity_;
  std::vector<Cell> cells_;
  std::vector<Exception> bad_;
};

}  // namespace summaryd
