#include "runtime/shipper/png.h"

#include <spng.h>

#include <array>
#include <memory>

#include "runtime/base/status.h"

namespace summaryd {
namespace {

int AppendToString(spng_ctx* /*context*/, void* png, void* bytes, size_t size) {
  static_cast<std::string*>(png)->append(static_cast<const char*>(bytes), size);
  return 0;
}

}  // namespace

absl::Status EncodePng(v1::Image& image) {
  static constexpr std::array<uint8_t, 4> kColorTypes = {
      SPNG_COLOR_TYPE_GRAYSCALE, SPNG_COLOR_TYPE_GRAYSCALE_ALPHA, SPNG_COLOR_TYPE_TRUECOLOR,
      SPNG_COLOR_TYPE_TRUECOLOR_ALPHA};
  const std::string& pixels = image.pixels();
  const uint32_t channels = image.channels();
  if (channels < 1 || channels > kColorTypes.size() || pixels.size() % channels != 0 ||
      uint64_t{image.height()} * image.width() != pixels.size() / channels) {
    return Invalid("the image has %d bytes of pixels, not %d x %d x %d", pixels.size(),
                   image.height(), image.width(), channels);
  }
  const std::unique_ptr<spng_ctx, void (*)(spng_ctx*)> context(spng_ctx_new(SPNG_CTX_ENCODER),
                                                               spng_ctx_free);
  spng_ihdr header{};
  header.width = image.width();
  header.height = image.height();
  header.bit_depth = 8;
  header.color_type = kColorTypes[channels - 1];
  std::string png;
  int error = spng_set_ihdr(context.get(), &header);
  // The helper shares the trainer's cores, so speed counts for more than size.
  if (error == 0) error = spng_set_option(context.get(), SPNG_IMG_COMPRESSION_LEVEL, 1);
  if (error == 0) error = spng_set_option(context.get(), SPNG_FILTER_CHOICE, SPNG_FILTER_CHOICE_UP);
  if (error == 0) error = spng_set_png_stream(context.get(), AppendToString, &png);
  if (error == 0) {
    error = spng_encode_image(context.get(), pixels.data(), pixels.size(), SPNG_FMT_PNG,
                              SPNG_ENCODE_FINALIZE);
  }
  if (error != 0) return Invalid("the image cannot be a PNG: %s", spng_strerror(error));
  image.set_png(std::move(png));
  return absl::OkStatus();
}

}  // namespace summaryd
