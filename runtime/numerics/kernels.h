// Vector kernels. Each call runs the best variant that the CPU supports.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/numerics/stats.h"

namespace summaryd {

// Adds `values` to `stats`. Fastest on blocks that fit the L1 cache: a block that turns out to
// hold a non-finite value is read a second time.
void Accumulate(std::span<const float> values, Stats& stats);
void Accumulate(std::span<const double> values, Stats& stats);

// Exact conversions from 16-bit floats. `out` has room for bits.size() values.
void WidenFloat16(std::span<const uint16_t> bits, float* out);
void WidenBFloat16(std::span<const uint16_t> bits, float* out);

}  // namespace summaryd
