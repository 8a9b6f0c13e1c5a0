#pragma once

#include <cstddef>
#include <vector>

#include "runtime/numerics/blocks.h"

namespace summaryd {

// Six rows of `thresholds` values, as TensorBoard wants them: true and false positives, true and
// false negatives, precision and recall. The three tensors have one size. A prediction outside 0 to
// 1 counts nowhere, and neither does an element with any value that is not finite.
std::vector<float> ComputePrCurve(const TensorView& labels, const TensorView& predictions,
                                  const TensorView& weights, size_t thresholds);

}  // namespace summaryd
