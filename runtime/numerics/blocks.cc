#include "runtime/numerics/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <ranges>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

// Drops dimensions of size 1 and joins those that are contiguous. Leaves at least one.
std::vector<Dimension> Coalesce(const TensorView& tensor) {
  std::vector<Dimension> joined;
  for (const Dimension& next : tensor.dimensions) {
    if (next.size == 1) continue;
    if (!joined.empty() && joined.back().stride_bytes == next.size * next.stride_bytes) {
      joined.back() = {.size = joined.back().size * next.size, .stride_bytes = next.stride_bytes};
    } else {
      joined.push_back(next);
    }
  }
  if (joined.empty()) joined.push_back({.size = 1, .stride_bytes = 0});
  return joined;
}

// Calls `visit` with the start of each innermost row.
template <typename Visit>
void ForEachRow(const char* data, std::span<const Dimension> outer, const Visit& visit) {
  if (outer.empty()) {
    visit(data);
    return;
  }
  for (int64_t i = 0; i < outer[0].size; ++i) {
    ForEachRow(data + (i * outer[0].stride_bytes), outer.subspan(1), visit);
  }
}

// Passes the tensor's elements to `emit` as blocks of T: in place where rows are long, dense and
// aligned, and gathered into a buffer otherwise. Blocks in place hold up to `longest` elements.
template <typename T>
void ForEachRawBlock(const TensorView& tensor, absl::FunctionRef<void(std::span<const T>)> emit,
                     size_t longest = kBlockSize) {
  const std::vector<Dimension> dimensions = Coalesce(tensor);
  const auto row_size = static_cast<size_t>(dimensions.back().size);
  const int64_t stride = dimensions.back().stride_bytes;
  std::array<T, kBlockSize> buffer;
  size_t filled = 0;
  const auto drain = [&] {
    if (filled > 0) emit({buffer.data(), std::exchange(filled, 0)});
  };
  const auto read_row = [&](const char* row) {
    const bool in_place = stride == sizeof(T) && row_size >= kBlockSize / 8 &&
                          reinterpret_cast<uintptr_t>(row) % alignof(T) == 0;
    if (in_place) drain();
    for (size_t done = 0; done < row_size;) {
      const size_t count = std::min(in_place ? longest : kBlockSize - filled, row_size - done);
      const char* from = row + (static_cast<int64_t>(done) * stride);
      done += count;
      if (in_place) {
        emit({reinterpret_cast<const T*>(from), count});
        continue;
      }
      if (stride == sizeof(T)) std::memcpy(&buffer[filled], from, count * sizeof(T));
      for (size_t i = 0; stride != sizeof(T) && i < count; ++i) {
        std::memcpy(&buffer[filled + i], from + (static_cast<int64_t>(i) * stride), sizeof(T));
      }
      filled += count;
      if (filled == kBlockSize) drain();
    }
  };
  ForEachRow(static_cast<const char*>(tensor.data),
             std::span(dimensions).first(dimensions.size() - 1), read_row);
  drain();
}

template <typename From, typename To>
void Cast(std::span<const From> values, To* out) {
  std::ranges::transform(values, out, [](From value) { return static_cast<To>(value); });
}

// Read as bytes, since a bool that holds neither 0 nor 1 is undefined behaviour.
void WidenBools(std::span<const uint8_t> values, float* out) {
  std::ranges::transform(values, out, [](uint8_t value) { return value != 0 ? 1.0F : 0.0F; });
}

template <typename From, typename To>
void ForEachWidenedBlock(const TensorView& tensor,
                         absl::FunctionRef<void(std::span<const To>)> emit,
                         void (*widen)(std::span<const From>, To*) = Cast<From, To>) {
  std::array<To, kBlockSize> wide;
  ForEachRawBlock<From>(tensor, [&](std::span<const From> block) {
    widen(block, wide.data());
    emit({wide.data(), block.size()});
  });
}

template <typename Bits>
Bits MaxMagnitudeBitsOf(const TensorView& tensor) {
  Bits high = 0;
  ForEachRawBlock<Bits>(
      tensor, [&](std::span<const Bits> block) { high = std::max(high, MaxMagnitudeBits(block)); },
      SIZE_MAX);
  return high;
}

}  // namespace

size_t SizeOf(DataType type) {
  using enum DataType;
  if (type == kFloat64 || type == kInt64 || type == kUint64) return 8;
  if (type == kFloat32 || type == kInt32 || type == kUint32) return 4;
  return type == kInt8 || type == kUint8 || type == kBool ? 1 : 2;
}

int64_t ElementCount(const TensorView& tensor) {
  int64_t count = 1;
  for (const Dimension& dimension : tensor.dimensions) count *= dimension.size;
  return count;
}

std::string ShapeOf(const TensorView& tensor) {
  std::string sizes;
  for (const Dimension& dimension : tensor.dimensions) {
    absl::StrAppend(&sizes, sizes.empty() ? "" : ", ", dimension.size);
  }
  return absl::StrCat("[", sizes, "]");
}

TensorView InMemoryOrder(TensorView tensor) {
  std::ranges::sort(tensor.dimensions, std::greater(),
                    [](const Dimension& dimension) { return std::abs(dimension.stride_bytes); });
  return tensor;
}

void ForEachBlock(const TensorView& tensor,
                  absl::FunctionRef<void(std::span<const float>)> on_floats,
                  absl::FunctionRef<void(std::span<const double>)> on_doubles) {
  if (ElementCount(tensor) == 0) return;
  switch (tensor.type) {
    case DataType::kFloat64: return ForEachRawBlock<double>(tensor, on_doubles);
    case DataType::kFloat32: return ForEachRawBlock<float>(tensor, on_floats);
    case DataType::kFloat16: return ForEachWidenedBlock<uint16_t>(tensor, on_floats, WidenFloat16);
    case DataType::kBFloat16:
      return ForEachWidenedBlock<uint16_t>(tensor, on_floats, WidenBFloat16);
    case DataType::kInt8: return ForEachWidenedBlock<int8_t>(tensor, on_floats);
    case DataType::kInt16: return ForEachWidenedBlock<int16_t>(tensor, on_floats);
    case DataType::kInt32: return ForEachWidenedBlock<int32_t>(tensor, on_doubles);
    case DataType::kInt64: return ForEachWidenedBlock<int64_t>(tensor, on_doubles);
    case DataType::kUint8: return ForEachWidenedBlock<uint8_t>(tensor, on_floats);
    case DataType::kUint16: return ForEachWidenedBlock<uint16_t>(tensor, on_floats);
    case DataType::kUint32: return ForEachWidenedBlock<uint32_t>(tensor, on_doubles);
    case DataType::kUint64: return ForEachWidenedBlock<uint64_t>(tensor, on_doubles);
    case DataType::kBool: return ForEachWidenedBlock<uint8_t>(tensor, on_floats, WidenBools);
  }
}

void CopyBytes(const TensorView& tensor, uint8_t* out) {
  if (ElementCount(tensor) == 0) return;
  ForEachRawBlock<uint8_t>(
      tensor, [&](std::span<const uint8_t> block) { out = std::ranges::copy(block, out).out; },
      SIZE_MAX);
}

Stats ComputeStats(const TensorView& tensor) {
  Stats stats;
  const TensorView ordered = InMemoryOrder(tensor);
  if (tensor.type != DataType::kBFloat16 || ElementCount(tensor) == 0) {
    ForEachBlock(ordered, [&](auto block) { Accumulate(block, stats); });
    return stats;
  }
  std::array<float, kBlockSize> wide;
  ForEachRawBlock<uint16_t>(ordered, [&](std::span<const uint16_t> block) {
    if (TryAccumulateBFloat16(block, stats)) return;
    WidenBFloat16(block, wide.data());
    Accumulate(std::span<const float>(wide.data(), block.size()), stats);
  });
  return stats;
}

Stats CheckFinite(const TensorView& tensor) {
  const double magnitude = MaxMagnitude(tensor);
  if (!std::isfinite(magnitude)) return ComputeStats(tensor);
  return {.counts = {.size = static_cast<uint64_t>(ElementCount(tensor))},
          .min = -magnitude,
          .max = magnitude};
}

double MaxMagnitude(const TensorView& tensor) {
  if (ElementCount(tensor) == 0) return 0;
  const TensorView ordered = InMemoryOrder(tensor);
  if (tensor.type == DataType::kFloat64)
    return std::bit_cast<double>(MaxMagnitudeBitsOf<int64_t>(ordered));
  if (tensor.type == DataType::kFloat32)
    return std::bit_cast<float>(MaxMagnitudeBitsOf<int32_t>(ordered));
  if (tensor.type != DataType::kFloat16 && tensor.type != DataType::kBFloat16) {
    return ComputeStats(ordered).magnitude();
  }
  const auto bits = static_cast<uint16_t>(MaxMagnitudeBitsOf<int16_t>(ordered));
  float wide = 0;
  (tensor.type == DataType::kFloat16 ? WidenFloat16 : WidenBFloat16)({&bits, 1}, &wide);
  return wide;
}

}  // namespace summaryd
