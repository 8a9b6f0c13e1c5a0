#pragma once

#include <cstdint>
#include <string>

#include "runtime/numerics/blocks.h"

namespace summaryd {

// A mono 16-bit WAV file. Samples are clipped to -1 to 1, and NaN is silence. Adds them, as they
// were before that, to `stats`. There must be under 2^30.
std::string EncodeWav(const TensorView& samples, uint32_t sample_rate_hz, Stats& stats);

}  // namespace summaryd
