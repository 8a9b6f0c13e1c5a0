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
// up to `columns` wide, and grey becomes RGB.
class ImageLayout {
 public:
  // `format` names each dimension of `tensor`: H and W, and optionally C and N, in any order.
  static absl::StatusOr<ImageLayout> Of(const TensorView& tensor, std::string_view format,
                                        int64_t columns = 8);

  // The size of Render()'s pixels.
  uint64_t bytes() const;

  // Renders the pixels. uint8 is kept. Every other type is multiplied by 255, clipped and
  // truncated, and NaN gives 0. Adds the original values to `stats`; for uint8, only their number.
  Image Render(Stats& stats) const;
  // Render() in two parts: Blank() returns the shape, and RenderInto() writes bytes() pixels.
  Image Blank() const;
  void RenderInto(char* out, Stats& stats) const;

 private:
  ImageLayout(TensorView nhwc, int64_t columns) : nhwc_(std::move(nhwc)), columns_(columns) {}

  TensorView nhwc_;
  int64_t columns_;
};

}  // namespace summaryd
