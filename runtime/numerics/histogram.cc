#include "runtime/numerics/histogram.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <ranges>

#include "runtime/base/status.h"
#include "runtime/numerics/default_buckets.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

std::vector<double> EqualEdges(const Stats& stats, int64_t count) {
  const bool spread = stats.min < stats.max;
  const double middle = stats.counts.finite() > 0 ? stats.min : 0.5;
  const double low = spread ? stats.min : middle - 0.5;
  const double high = spread ? stats.max : middle + 0.5;
  // Halves keep the width finite for any pair of doubles.
  const double half_width = ((high / 2) - (low / 2)) / static_cast<double>(count);
  std::vector<double> edges = {low};
  for (int64_t i = 1; i < count; ++i) {
    edges.push_back(std::clamp(2 * ((low / 2) + (static_cast<double>(i) * half_width)), low, high));
  }
  edges.push_back(high);
  return edges;
}

// How many edges are at or below `value`. Data defeats a branch predictor, so this has no branch.
size_t EdgesUpTo(std::span<const double> edges, double value) {
  size_t low = 0;
  for (size_t rest = edges.size(); rest > 1; rest -= rest / 2) {
    low += edges[low + (rest / 2)] <= value ? rest / 2 : 0;
  }
  return low + (edges[low] <= value ? 1 : 0);
}

Buckets CountBetween(const TensorView& tensor, std::vector<double> edges) {
  std::vector<uint64_t> counts(edges.size() + 1);
  const auto last = static_cast<double>(edges.size() - 2);
  const double scale = (last + 1) / (edges.back() - edges.front());
  const bool even = std::ranges::all_of(std::views::iota(size_t{0}, edges.size()), [&](size_t i) {
    return std::abs(((edges[i] - edges.front()) * scale) - static_cast<double>(i)) < 0.1;
  });
  ForEachBlock(tensor, [&](auto block) {
    for (const double value : block) {
      if (even && value >= edges.front() && value < edges.back()) {
        const auto guess = static_cast<size_t>(std::min((value - edges.front()) * scale, last));
        if (value >= edges[guess] && value < edges[guess + 1]) {
          ++counts[guess + 1];
          continue;
        }
      }
      if (std::isfinite(value)) ++counts[EdgesUpTo(edges, value) - (value == edges.back() ? 1 : 0)];
    }
  });
  return {.edges = std::move(edges), .counts = std::move(counts)};
}

Buckets JoinNeighbours(const Buckets& buckets, size_t max_bins) {
  const size_t inner = buckets.edges.size() - 1;
  const size_t group = std::max<size_t>(inner / max_bins, 1);
  Buckets joined = {.edges = {buckets.edges.front()}, .counts = {buckets.counts.front()}};
  for (size_t first = 0; first < inner; first += group) {
    const auto members =
        std::span(buckets.counts).subspan(first + 1, std::min(group, inner - first));
    joined.edges.push_back(buckets.edges[first + members.size()]);
    joined.counts.push_back(std::accumulate(members.begin(), members.end(), uint64_t{0}));
  }
  joined.counts.push_back(buckets.counts.back());
  return joined;
}

double ClampToFinite(double sum) {
  constexpr double kMax = std::numeric_limits<double>::max();
  return std::isnan(sum) ? 0 : std::clamp(sum, -kMax, kMax);
}

}  // namespace

Buckets CountDefault(const TensorView& tensor, Stats& stats) {
  const auto counter = std::make_unique<DefaultBucketCounter>();
  ForEachBlock(InMemoryOrder(tensor), [&](auto block) {
    Accumulate(block, stats);
    counter->Add(block);
  });
  return {.edges = {DefaultEdges().begin(), DefaultEdges().end()}, .counts = counter->Finish()};
}

absl::Status CheckBins(const Bins& bins) {
  if (bins.equal_count < 0 || bins.equal_count > kMaxBins || std::ssize(bins.edges) > kMaxBins) {
    return Invalid("bins must give 1 to %d buckets", kMaxBins);
  }
  if (bins.max_bins < 0) return Invalid("max_bins must be positive");
  if (bins.edges.size() == 1 || !std::ranges::is_sorted(bins.edges) ||
      !std::ranges::all_of(bins.edges, [](double edge) { return std::isfinite(edge); })) {
    return Invalid("bins must be at least two finite edges in ascending order");
  }
  return absl::OkStatus();
}

absl::StatusOr<Histogram> ComputeHistogram(const TensorView& tensor, const Bins& bins) {
  SUMMARYD_RETURN_IF_ERROR(CheckBins(bins));
  const TensorView ordered = InMemoryOrder(tensor);
  if (bins.edges.empty() && bins.equal_count == 0) {
    Stats stats;
    Buckets buckets = CountDefault(ordered, stats);
    return HistogramOf(stats, std::move(buckets), bins.max_bins);
  }
  const Stats stats = ComputeStats(ordered);
  return HistogramOf(
      stats,
      CountBetween(ordered, bins.edges.empty() ? EqualEdges(stats, bins.equal_count) : bins.edges),
      bins.max_bins);
}

Histogram HistogramOf(const Stats& totals, Buckets buckets, int64_t max_bins) {
  Histogram histogram;
  Stats& stats = histogram.stats = totals;
  if (stats.counts.finite() == 0) {
    stats.min = stats.max = 0;
    return histogram;
  }
  stats.sum = ClampToFinite(stats.sum);
  stats.sum_squares = ClampToFinite(stats.sum_squares);
  if (max_bins > 0) buckets = JoinNeighbours(buckets, static_cast<size_t>(max_bins));

  size_t first = 0;
  size_t end = buckets.counts.size();
  while (first + 1 < end && buckets.counts[first] == 0) ++first;
  while (end > first + 1 && buckets.counts[end - 1] == 0) --end;
  for (size_t i = first > 0 ? first - 1 : 0; i < end; ++i) {
    histogram.limits.push_back(i < buckets.edges.size() ? buckets.edges[i] : stats.max);
    histogram.counts.push_back(static_cast<double>(buckets.counts[i]));
  }
  return histogram;
}

Histogram RawHistogram(Histogram given) {
  Stats& stats = given.stats;
  // A running minimum and maximum that saw no value are still infinite.
  if (stats.counts.size == 0) stats.min = stats.max = 0;
  const auto count = [&](double& value, double instead) {
    const Counts counts = CountsOf(value);
    stats.counts.nan += counts.nan;
    stats.counts.pos_inf += counts.pos_inf;
    stats.counts.neg_inf += counts.neg_inf;
    stats.counts.size += counts.nonfinite();
    if (counts.nonfinite() > 0) value = instead;
  };
  // Callers use an infinite outer edge for an open-ended bucket, so it is no bad value.
  double previous = 0;
  for (double& limit : given.limits) {
    if (std::isnan(limit)) count(limit, previous);
    previous = limit = ClampToFinite(limit);
  }
  for (double& bucket : given.counts) count(bucket, 0);
  count(stats.min, given.limits.empty() ? 0 : given.limits.front());
  count(stats.max, given.limits.empty() ? 0 : given.limits.back());
  if (std::isnan(stats.sum)) count(stats.sum, 0);
  stats.sum = ClampToFinite(stats.sum);
  stats.sum_squares = ClampToFinite(stats.sum_squares);
  given.raw = true;
  return given;
}

}  // namespace summaryd
