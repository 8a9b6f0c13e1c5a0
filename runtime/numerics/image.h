#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/numerics/blocks.h"
#include "runtime/numerics/stats.h"

namespace summaryd {

// Bytes row by row, channels interleaved.
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::string pixels;
};

// An image or a batch of them, and how it becomes one picture, as in PyTorch: a batch is a grid
// up to 8 wide, and grey becomes RGB.
class ImageLayout {
 public:
  // `format` names each dimension of `tensor`: H and W, and optionally C and N, in any order.
  static absl::StatusOr<ImageLayout> Of(const TensorView& tensor, std::string_view format);

  // The size of Render()'s pixels.
  uint64_t bytes() const;

  // uint8 is kept. Every other type is multiplied by 255, clipped and truncated; NaN gives 0.
  // Adds the values, as they were before that, to `stats`.
  Image Render(Stats& stats) const;

 private:
  explicit ImageLayout(TensorView nhwc) : nhwc_(std::move(nhwc)) {}
  Image Blank() const;

  TensorView nhwc_;
};

}  // namespace summaryd
