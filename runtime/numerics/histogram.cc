#include "runtime/numerics/histogram.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>

#include "runtime/base/status.h"
#include "runtime/numerics/default_buckets.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

// `counts` has one more entry than `edges`, as DefaultBucketCounter::Finish() describes.
struct Buckets {
  std::vector<double> edges;
  std::vector<uint64_t> counts;
};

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

Buckets CountBetween(const TensorView& tensor, std::vector<double> edges) {
  std::vector<uint64_t> counts(edges.size() + 1);
  ForEachBlock(tensor, [&](auto block) {
    for (const double value : block) {
      if (!std::isfinite(value)) continue;
      const auto above = std::ranges::upper_bound(edges, value) - edges.begin();
      ++counts[static_cast<size_t>(value == edges.back() ? above - 1 : above)];
    }
  });
  return {.edges = std::move(edges), .counts = std::move(counts)};
}

Buckets CountDefault(const TensorView& tensor, Stats& stats) {
  const auto counter = std::make_unique<DefaultBucketCounter>();
  ForEachBlock(tensor, [&](auto block) {
    Accumulate(block, stats);
    counter->Add(block);
  });
  return {.edges = {DefaultEdges().begin(), DefaultEdges().end()}, .counts = counter->Finish()};
}

Buckets JoinNeighbours(const Buckets& buckets, size_t max_bins) {
  const size_t inner = buckets.edges.size() - 1;
  const size_t group = (inner + max_bins - 1) / max_bins;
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

absl::StatusOr<Histogram> ComputeHistogram(const TensorView& tensor, const Bins& bins) {
  SUMMARYD_RETURN_IF_ERROR(CheckBins(bins));
  const TensorView ordered = InMemoryOrder(tensor);
  Histogram histogram;
  Stats& stats = histogram.stats;
  Buckets buckets;
  if (bins.edges.empty() && bins.equal_count == 0) {
    buckets = CountDefault(ordered, stats);
  } else {
    stats = ComputeStats(ordered);
    buckets = CountBetween(ordered,
                           bins.edges.empty() ? EqualEdges(stats, bins.equal_count) : bins.edges);
  }
  if (stats.counts.finite() == 0) {
    stats.min = stats.max = 0;
    return histogram;
  }
  stats.sum = ClampToFinite(stats.sum);
  stats.sum_squares = ClampToFinite(stats.sum_squares);
  if (bins.max_bins > 0) buckets = JoinNeighbours(buckets, static_cast<size_t>(bins.max_bins));

  size_t first = 0;
  size_t end = buckets.counts.size();
  while (buckets.counts[first] == 0) ++first;
  while (buckets.counts[end - 1] == 0) --end;
  for (size_t i = first > 0 ? first - 1 : 0; i < end; ++i) {
    histogram.limits.push_back(i < buckets.edges.size() ? buckets.edges[i] : stats.max);
    histogram.counts.push_back(static_cast<double>(buckets.counts[i]));
  }
  return histogram;
}

}  // namespace summaryd
