// Internal to summaryd: nothing in this header is public API.
#pragma once

#include <cstdint>
#include <vector>

namespace summaryd::internal {

// Later releases only append to this list.
enum class DataType : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kBool,
};

struct Dimension {
  int64_t size;
  int64_t stride_bytes;  // May be zero or negative, and need not keep elements aligned.
};

// Borrows an array of any rank and layout. With no dimensions it holds one element.
struct TensorView {
  const void* data;
  DataType type;
  std::vector<Dimension> dimensions;
};

}  // namespace summaryd::internal
