#include "runtime/numerics/pr_curve.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

namespace summaryd {
namespace {

std::vector<double> ToDoubles(const TensorView& tensor) {
  std::vector<double> values;
  values.reserve(ElementCount(tensor));
  ForEachBlock(tensor,
               [&](auto block) { values.insert(values.end(), block.begin(), block.end()); });
  return values;
}

}  // namespace

std::vector<float> ComputePrCurve(const TensorView& labels, const TensorView& predictions,
                                  const TensorView& weights, size_t thresholds) {
  const std::vector<double> truth = ToDoubles(labels);
  const std::vector<double> weight = ToDoubles(weights);
  std::vector<double> positives(thresholds);
  std::vector<double> negatives(thresholds);
  size_t i = 0;
  ForEachBlock(predictions, [&](auto block) {
    // Compute in the predictions' own precision, so that each gets the threshold that PyTorch gives
    // it.
    const auto top = static_cast<std::ranges::range_value_t<decltype(block)>>(thresholds - 1);
    for (const auto prediction : block) {
      const auto bucket = std::floor(prediction * top);
      if (bucket >= 0 && bucket <= top && std::isfinite(truth[i] * weight[i])) {
        positives[static_cast<size_t>(bucket)] += truth[i] * weight[i];
        negatives[static_cast<size_t>(bucket)] += (1 - truth[i]) * weight[i];
      }
      ++i;
    }
  });
  std::partial_sum(positives.rbegin(), positives.rend(), positives.rbegin());
  std::partial_sum(negatives.rbegin(), negatives.rend(), negatives.rbegin());

  constexpr double kLeast = 1e-7;  // Keeps 0/0 at 0.
  std::vector<float> rows(6 * thresholds);
  for (size_t t = 0; t < thresholds; ++t) {
    const double hits = positives[t];
    size_t at = t;
    for (const double value :
         {hits, negatives[t], negatives[0] - negatives[t], positives[0] - hits,
          hits / std::max(kLeast, hits + negatives[t]), hits / std::max(kLeast, positives[0])}) {
      rows[std::exchange(at, at + thresholds)] = static_cast<float>(value);
    }
  }
  return rows;
}

}  // namespace summaryd
