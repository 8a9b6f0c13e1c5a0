// Our PNG encoder, against the library that could replace it. It is worth its code only while it is
// at least 1.5 times as fast.
#include <spng.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "runtime/base/clock.h"
#include "summaryd/events/png.h"

namespace summaryd {
namespace {

constexpr uint32_t kSide = 512;

// Each function returns a number, so that its work cannot be optimized away.
void Compare(const char* what, const std::function<size_t()>& ours,
             const std::function<size_t()>& library) {
  const auto seconds = [](const std::function<size_t()>& work) {
    const Instant start = Now();
    if (work() == 0) std::cerr << "a pass gave nothing\n";
    return std::chrono::duration<double>(Now() - start).count();
  };
  std::vector<double> ratios(21);
  for (double& ratio : ratios) ratio = seconds(library) / seconds(ours);
  std::ranges::sort(ratios);
  const double median = ratios[ratios.size() / 2];
  std::cout << absl::StrFormat("%s: %.1f times as fast; goal 1.5: %s\n", what, median,
                               median >= 1.5 ? "met" : "MISSED");
}

// Smooth shapes with some noise, which compress about as a photo does.
v1::Image Photo() {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  v1::Image image;
  image.set_height(kSide);
  image.set_width(kSide);
  image.set_channels(3);
  for (uint32_t i = 0; i < kSide * kSide * 3; ++i) {
    const uint32_t row = i / (3 * kSide);
    const double shade = std::sin(row / 40.0) * std::cos((i % (3 * kSide) / 150.0) + (i % 3));
    image.mutable_pixels()->push_back(
        static_cast<char>(std::lround(120 + (100 * shade)) + (random() % 8)));
  }
  return image;
}

size_t EncodeWithLibspng(const v1::Image& image) {
  spng_ctx* context = spng_ctx_new(SPNG_CTX_ENCODER);
  spng_set_option(context, SPNG_ENCODE_TO_BUFFER, 1);
  spng_set_option(context, SPNG_IMG_COMPRESSION_LEVEL, 1);
  spng_set_option(context, SPNG_FILTER_CHOICE, SPNG_FILTER_CHOICE_UP);
  spng_ihdr header{};
  header.width = header.height = kSide;
  header.bit_depth = 8;
  header.color_type = SPNG_COLOR_TYPE_TRUECOLOR;
  spng_set_ihdr(context, &header);
  spng_encode_image(context, image.pixels().data(), image.pixels().size(), SPNG_FMT_PNG,
                    SPNG_ENCODE_FINALIZE);
  size_t size = 0;
  int error = 0;
  std::free(spng_get_png_buffer(context, &size, &error));
  spng_ctx_free(context);
  return size;
}

void Run() {
  const v1::Image photo = Photo();
  Compare(
      "PNG of 512x512, against libspng's fastest settings",
      [&] {
        v1::Image image = photo;
        return EncodePng(image).ok() ? image.png().size() : 0;
      },
      [&] { return EncodeWithLibspng(photo); });
}

}  // namespace
}  // namespace summaryd

int main() {  // NOLINT(bugprone-exception-escape): an abort says enough here
  summaryd::Run();
}
