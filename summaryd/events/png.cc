// The helper shares the trainer's cores, so speed counts for more than size. PNG libraries deflate
// with zlib, which is slower than ISA-L. `./dev bench codecs` measures the difference.
#include "summaryd/events/png.h"

#include <isa-l/crc.h>
#include <isa-l/igzip_lib.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "runtime/base/status.h"

namespace summaryd {
namespace {

// The filter that suits a row is kept for this many.
constexpr size_t kRowsPerChoice = 16;
constexpr uint8_t kFilters = 5;

// `predict` takes the bytes to the left, above, and above to the left.
template <typename Predict>
void Subtract(const uint8_t* __restrict row, const uint8_t* __restrict above, size_t size,
              size_t channels, uint8_t* __restrict out, const Predict& predict) {
  for (size_t i = 0; i < channels; ++i) out[i] = row[i] - predict(0, above[i], 0);
  for (size_t i = channels; i < size; ++i) {
    out[i] = row[i] - predict(row[i - channels], above[i], above[i - channels]);
  }
}

// In 16 bits, which lets the compiler work on many at once.
uint8_t Paeth(int16_t left, int16_t up, int16_t corner) {
  const auto distance = [](int16_t a) { return std::max<int16_t>(a, -a); };
  const int16_t to_left = distance(up - corner);
  const int16_t to_up = distance(left - corner);
  const int16_t to_corner = distance(left + up - corner - corner);
  const int16_t other = to_up <= to_corner ? up : corner;
  return to_left <= std::min(to_up, to_corner) ? left : other;
}

void Filter(uint8_t filter, const uint8_t* row, const uint8_t* above, size_t size, size_t channels,
            uint8_t* out) {
  const auto with = [&](const auto& predict) {
    Subtract(row, above, size, channels, out, predict);
  };
  switch (filter) {
    case 1: return with([](uint8_t left, uint8_t, uint8_t) { return left; });
    case 2: return with([](uint8_t, uint8_t up, uint8_t) { return up; });
    case 3: return with([](uint8_t left, uint8_t up, uint8_t) { return (left + up) / 2; });
    case 4:
      return with([](uint8_t left, uint8_t up, uint8_t corner) { return Paeth(left, up, corner); });
    default: std::copy_n(row, size, out);
  }
}

// The usual rule: the smallest sum of differences.
uint8_t ChooseFilter(const uint8_t* row, const uint8_t* above, size_t size, size_t channels,
                     uint8_t* scratch) {
  std::array<uint32_t, kFilters> sums{};
  for (uint8_t filter = 0; filter < kFilters; ++filter) {
    Filter(filter, row, above, size, channels, scratch);
    uint32_t sum = 0;
    for (size_t i = 0; i < size; ++i) sum += std::min<uint8_t>(scratch[i], -scratch[i]);
    sums[filter] = sum;
  }
  return std::ranges::min_element(sums) - sums.begin();
}

std::vector<uint8_t> FilterRows(const v1::Image& image) {
  const size_t size = size_t{image.width()} * image.channels();
  const auto* pixels = reinterpret_cast<const uint8_t*>(image.pixels().data());
  const std::vector<uint8_t> zeros(size);
  std::vector<uint8_t> rows((size + 1) * image.height());
  uint8_t filter = 0;
  for (size_t y = 0; y < image.height(); ++y) {
    const uint8_t* row = pixels + (y * size);
    const uint8_t* above = y == 0 ? zeros.data() : row - size;
    uint8_t* out = &rows[y * (size + 1)];
    if (y == 0 || y % kRowsPerChoice == 1) {
      filter = ChooseFilter(row, above, size, image.channels(), out + 1);
    }
    *out = filter;
    Filter(filter, row, above, size, image.channels(), out + 1);
  }
  return rows;
}

absl::StatusOr<std::string> Deflate(std::vector<uint8_t> bytes) {
  const auto stream = std::make_unique_for_overwrite<isal_zstream>();
  std::vector<uint8_t> work(ISAL_DEF_LVL1_DEFAULT);
  // Room for stored blocks, which it falls back on.
  std::string out(bytes.size() + (bytes.size() / 1024) + 1024, '\0');
  isal_deflate_stateless_init(stream.get());
  stream->level = 1;
  stream->level_buf = work.data();
  stream->level_buf_size = work.size();
  stream->gzip_flag = IGZIP_ZLIB;
  stream->end_of_stream = 1;
  stream->next_in = bytes.data();
  stream->avail_in = bytes.size();
  stream->next_out = reinterpret_cast<uint8_t*>(out.data());
  stream->avail_out = out.size();
  if (const int error = isal_deflate_stateless(stream.get()); error != COMP_OK) {
    return Invalid("the image cannot be compressed: ISA-L error %d", error);
  }
  out.resize(stream->total_out);
  return out;
}

std::string BigEndian(uint32_t number) {
  number = __builtin_bswap32(number);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

void AppendChunk(const char* type, const std::string& data, std::string& png) {
  png += BigEndian(data.size());
  const size_t begin = png.size();
  png.append(type).append(data);
  png += BigEndian(
      crc32_gzip_refl(0, reinterpret_cast<const uint8_t*>(&png[begin]), png.size() - begin));
}

}  // namespace

absl::Status EncodePng(v1::Image& image) {
  static constexpr std::array<char, 4> kColorTypes = {0, 4, 2, 6};  // By the number of channels.
  const std::string& pixels = image.pixels();
  const uint32_t channels = image.channels();
  if (channels < 1 || channels > kColorTypes.size() || pixels.empty() ||
      pixels.size() % channels != 0 ||
      uint64_t{image.height()} * image.width() != pixels.size() / channels) {
    return Invalid("the image has %d bytes of pixels, not %d x %d x %d", pixels.size(),
                   image.height(), image.width(), channels);
  }
  SUMMARYD_ASSIGN_OR_RETURN(const std::string deflated, Deflate(FilterRows(image)));
  std::string png = "\x89PNG\r\n\x1a\n";
  png.reserve(deflated.size() + 64);
  // 8 bits a sample, and then the only compression, the only set of filters, and no interlacing.
  AppendChunk("IHDR",
              BigEndian(image.width()) + BigEndian(image.height()) +
                  std::string{8, kColorTypes[channels - 1], 0, 0, 0},
              png);
  AppendChunk("IDAT", deflated, png);
  AppendChunk("IEND", "", png);
  image.set_png(std::move(png));
  return absl::OkStatus();
}

}  // namespace summaryd
