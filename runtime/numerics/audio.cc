#include "runtime/numerics/audio.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "runtime/numerics/kernels.h"

namespace summaryd {

std::string EncodeWav(const TensorView& samples, uint32_t sample_rate_hz, Stats& stats) {
  const auto bytes = static_cast<uint32_t>(2 * ElementCount(samples));
  std::string wav;
  wav.reserve(44 + bytes);
  const auto put = [&](auto... numbers) {
    (wav.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
  };
  wav += "RIFF";
  put(36 + bytes);
  wav += "WAVEfmt ";
  // Its size; PCM; one channel; the rate; bytes a second; bytes a frame; bits a sample.
  put(uint32_t{16}, uint16_t{1}, uint16_t{1}, sample_rate_hz, 2 * sample_rate_hz, uint16_t{2},
      uint16_t{16});
  wav += "data";
  put(bytes);
  ForEachBlock(samples, [&](auto block) {
    Accumulate(block, stats);
    using Number = std::ranges::range_value_t<decltype(block)>;
    for (const Number sample : block) {
      put(static_cast<int16_t>(std::isnan(sample) ? 0 : std::clamp<Number>(sample, -1, 1) * 32767));
    }
  });
  return wav;
}

}  // namespace summaryd
