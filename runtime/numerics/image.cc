#include "runtime/numerics/image.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/ascii.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

// Writes the elements in row-major order, each as one byte.
void Quantize(const TensorView& tensor, uint8_t* out, Stats& stats) {
  if (tensor.type == DataType::kUint8) {
    CopyBytes(tensor, out);
    stats.counts.size += ElementCount(tensor);
    return;
  }
  const auto scale = [&](std::span<const float> block) {
    ScaleToBytes(block, std::exchange(out, out + block.size()));
  };
  ForEachBlock(
      tensor,
      [&](std::span<const float> block) {
        Accumulate(block, stats);
        scale(block);
      },
      [&](std::span<const double> block) {
        Accumulate(block, stats);
        scale(std::vector<float>(block.begin(), block.end()));
      });
}

}  // namespace

absl::StatusOr<ImageLayout> ImageLayout::Of(const TensorView& tensor, std::string_view format,
                                            int64_t columns) {
  const std::string letters = absl::AsciiStrToUpper(std::string(format));
  std::string sorted = letters;
  std::ranges::sort(sorted);
  if (sorted != "HW" && sorted != "CHW" && sorted != "HNW" && sorted != "CHNW") {
    return Invalid("format %s is not H and W, with C or N if needed, once each", Quoted(format));
  }
  if (letters.size() != tensor.dimensions.size()) {
    return Invalid("format %s names %d dimensions, but the shape is %s", letters, letters.size(),
                   ShapeOf(tensor));
  }
  TensorView nhwc = {.data = tensor.data, .type = tensor.type, .dimensions = {}};
  for (const char letter : {'N', 'H', 'W', 'C'}) {
    const size_t at = letters.find(letter);
    nhwc.dimensions.push_back(at == std::string::npos ? Dimension{.size = 1, .stride_bytes = 0}
                                                      : tensor.dimensions[at]);
  }
  if (const int64_t channels = nhwc.dimensions[3].size; channels > 4) {
    return Invalid(
        "shape %s in format %s has %d channels, and an image has 1 to 4; "
        "is the format right?",
        ShapeOf(tensor), letters, channels);
  }
  return ImageLayout(std::move(nhwc), columns);
}

Image ImageLayout::Blank() const {
  const int64_t count = nhwc_.dimensions[0].size;
  const int64_t channels = nhwc_.dimensions[3].size;
  return {.height = nhwc_.dimensions[1].size * ((count + columns_ - 1) / columns_),
          .width = nhwc_.dimensions[2].size * std::min(count, columns_),
          .channels = channels == 1 ? 3 : channels,
          .pixels = {}};
}

uint64_t ImageLayout::bytes() const {
  const Image image = Blank();
  return static_cast<uint64_t>(image.height) * image.width * image.channels;
}

Image ImageLayout::Render(Stats& stats) const {
  Image image = Blank();
  image.pixels.resize(bytes());
  RenderInto(image.pixels.data(), stats);
  return image;
}

void ImageLayout::RenderInto(char* out, Stats& stats) const {
  const Dimension n = nhwc_.dimensions[0];
  const Dimension h = nhwc_.dimensions[1];
  const Dimension w = nhwc_.dimensions[2];
  const Dimension c = nhwc_.dimensions[3];
  const Image image = Blank();
  if (bytes() == 0) return;
  auto* const pixels = reinterpret_cast<uint8_t*>(out);
  if (n.size > columns_ && n.size % columns_ != 0) std::fill_n(pixels, bytes(), 0);
  // Reading each plane in order and interleaving afterwards is far faster than gathering pixels.
  const bool planar =
      c.size == 1 || (c.size == 3 && std::abs(c.stride_bytes) > std::abs(w.stride_bytes));
  if (!planar && n.size == 1) {
    Quantize(nhwc_, pixels, stats);
    return;
  }
  // A band of rows at a time, so that it is still in the cache.
  const int64_t band = std::max<int64_t>(16 * 1024 / std::max<int64_t>(w.size, 1), 1);
  std::vector<uint8_t> dense(std::min(band, h.size) * w.size * c.size);
  for (int64_t i = 0; i < n.size; ++i) {
    for (int64_t top = 0; top < h.size; top += band) {
      const Dimension rows = {.size = std::min(band, h.size - top), .stride_bytes = h.stride_bytes};
      Quantize({.data = static_cast<const char*>(nhwc_.data) + (i * n.stride_bytes) +
                        (top * h.stride_bytes),
                .type = nhwc_.type,
                .dimensions = planar ? std::vector{c, rows, w} : std::vector{rows, w, c}},
               dense.data(), stats);
      const int64_t plane = c.size == 1 ? 0 : rows.size * w.size;
      for (int64_t y = 0; y < rows.size; ++y) {
        const int64_t row = (i / columns_ * h.size) + top + y;
        uint8_t* to = pixels + (((row * image.width) + (i % columns_ * w.size)) * image.channels);
        if (planar) {
          const uint8_t* from = &dense[y * w.size];
          Interleave(from, from + plane, from + (2 * plane), w.size, to);
        } else {
          std::copy_n(&dense[y * w.size * c.size], w.size * c.size, to);
        }
      }
    }
  }
}

}  // namespace summaryd
