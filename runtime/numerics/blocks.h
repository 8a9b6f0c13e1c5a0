// Turns a tensor of any type and layout into dense blocks that the kernels can read.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/numerics/stats.h"
#include "summaryd/internal/tensor_view.h"

namespace summaryd {

using internal::DataType;
using internal::Dimension;
using internal::TensorView;

// The most values in a block; small enough for the L1 cache.
inline constexpr size_t kBlockSize = 2048;

size_t SizeOf(DataType type);
int64_t ElementCount(const TensorView& tensor);
// "[3, 28, 28]".
std::string ShapeOf(const TensorView& tensor);

// The same elements, in the order in which memory is fastest to read.
TensorView InMemoryOrder(TensorView tensor);

// Passes every element, in row-major order, to one of the two functions: `on_floats` for types
// that float holds exactly, and `on_doubles` for the rest.
void ForEachBlock(const TensorView& tensor,
                  absl::FunctionRef<void(std::span<const float>)> on_floats,
                  absl::FunctionRef<void(std::span<const double>)> on_doubles);

// The same, for a `visit` that takes either kind of block.
template <typename Visit>
void ForEachBlock(const TensorView& tensor, const Visit& visit) {
  ForEachBlock(tensor, visit, visit);
}

// Copies a tensor of one-byte elements, in row-major order.
void CopyBytes(const TensorView& tensor, uint8_t* out);

Stats ComputeStats(const TensorView& tensor);

// The finite check, as fast as memory: the largest absolute value, which is NaN or Inf if any
// element is. 0 if there is none.
double MaxMagnitude(const TensorView& tensor);

// Returns only the counts and the magnitude. For a finite tensor it costs one MaxMagnitude().
Stats CheckFinite(const TensorView& tensor);

}  // namespace summaryd
