#include "runtime/numerics/image.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

constexpr int64_t kGridColumns = 8;

// Writes the elements in row-major order, each as one byte.
void Quantize(const TensorView& tensor, char* out, Stats& stats) {
  const float scale = tensor.type == DataType::kUint8 ? 1 : 255;
  ForEachBlock(tensor, [&](auto block) {
    Accumulate(block, stats);
    out = std::ranges::transform(block, out, [scale](auto value) {
            // In float, as PyTorch does. The comparisons send NaN to 0.
            const float scaled = static_cast<float>(value) * scale;
            const float floored = scaled > 0 ? scaled : 0;
            return static_cast<char>(static_cast<int>(floored < 255 ? floored : 255));
          }).out;
  });
}

}  // namespace

absl::StatusOr<ImageLayout> ImageLayout::Of(const TensorView& tensor, std::string_view format) {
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
  return ImageLayout(std::move(nhwc));
}

Image ImageLayout::Blank() const {
  const int64_t count = nhwc_.dimensions[0].size;
  const int64_t channels = nhwc_.dimensions[3].size;
  return {.height = nhwc_.dimensions[1].size * ((count + kGridColumns - 1) / kGridColumns),
          .width = nhwc_.dimensions[2].size * std::min(count, kGridColumns),
          .channels = channels == 1 ? 3 : channels,
          .pixels = {}};
}

uint64_t ImageLayout::bytes() const {
  const Image image = Blank();
  return static_cast<uint64_t>(image.height) * image.width * image.channels;
}

Image ImageLayout::Render(Stats& stats) const {
  std::string dense(static_cast<size_t>(ElementCount(nhwc_)), '\0');
  Quantize(nhwc_, dense.data(), stats);
  const int64_t count = nhwc_.dimensions[0].size;
  const int64_t height = nhwc_.dimensions[1].size;
  const int64_t width = nhwc_.dimensions[2].size;
  const int64_t channels = nhwc_.dimensions[3].size;
  Image image = Blank();
  if (count == 1 && channels == image.channels) {
    image.pixels = std::move(dense);
    return image;
  }
  image.pixels.resize(bytes());
  const char* from = dense.data();
  for (int64_t n = 0; n < count; ++n) {
    for (int64_t y = 0; y < height; ++y, from += width * channels) {
      const int64_t row = (n / kGridColumns * height) + y;
      char* to = image.pixels.data() +
                 (((row * image.width) + (n % kGridColumns * width)) * image.channels);
      if (channels == image.channels) {
        std::copy_n(from, width * channels, to);
      } else {
        for (int64_t x = 0; x < width; ++x) std::fill_n(to + (3 * x), 3, from[x]);
      }
    }
  }
  return image;
}

}  // namespace summaryd
