#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/numerics/blocks.h"
#include "runtime/numerics/stats.h"

namespace summaryd {

// How to bucket. With nothing set: PyTorch's default buckets.
struct Bins {
  std::vector<double> edges;  // Finite and ascending; at least two.
  int64_t equal_count = 0;    // This many equal buckets from the finite min to the finite max.
  int64_t max_bins = 0;       // Join neighbours in equal groups, down to no fewer than this.
};

inline constexpr int64_t kMaxBins = 1'000'000;

// The finite values of a tensor. Every number in it is finite; with no finite value, all are 0.
struct Histogram {
  Stats stats;
  std::vector<double> limits;  // Right edges.
  std::vector<double> counts;
  bool raw = false;  // As in summaryd.v1.Histogram.
};

// `counts` has one more entry than `edges`, as DefaultBucketCounter::Finish() describes.
struct Buckets {
  std::vector<double> edges;
  std::vector<uint64_t> counts;
};

// Counts the values into the default buckets, and adds them to `stats`.
Buckets CountDefault(const TensorView& tensor, Stats& stats);

absl::Status CheckBins(const Bins& bins);

// Gives the buckets that PyTorch's writer would: the occupied range, and one empty bucket on its
// left. Unlike there, values beyond the outer edges get a bucket too. Fails only on bad `bins`.
absl::StatusOr<Histogram> ComputeHistogram(const TensorView& tensor, const Bins& bins = {});

// The same, from values that were counted elsewhere, as on a GPU.
Histogram HistogramOf(const Stats& totals, Buckets buckets, int64_t max_bins);

// Makes a caller's own numbers safe for TensorBoard. Those that were not finite are replaced, and
// are added to the non-finite counts.
Histogram RawHistogram(Histogram given);

}  // namespace summaryd
