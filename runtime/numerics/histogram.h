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
  int64_t max_bins = 0;       // Join neighbouring buckets until at most this many are left.
};

inline constexpr int64_t kMaxBins = 1'000'000;

// The finite values of a tensor. Every number in it is finite; with no finite value, all are 0.
struct Histogram {
  Stats stats;
  std::vector<double> limits;  // Right edges.
  std::vector<double> counts;
};

// Gives the buckets that PyTorch's writer would: the occupied range, and one empty bucket on its
// left. Unlike there, values beyond the outer edges get a bucket too. Fails only on bad `bins`.
absl::StatusOr<Histogram> ComputeHistogram(const TensorView& tensor, const Bins& bins = {});

}  // namespace summaryd
