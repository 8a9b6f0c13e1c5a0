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

// The same without widening, for the usual block: whole vectors of finite, moderate values. For
// any other it adds nothing and returns false. The sums have float's precision.
bool TryAccumulateBFloat16(std::span<const uint16_t> bits, Stats& stats);

// Takes the bits of floats of any width, and gives those of the largest magnitude. That is NaN or
// Inf if any value is, and 0 if there is none.
int16_t MaxMagnitudeBits(std::span<const int16_t> bits);
int32_t MaxMagnitudeBits(std::span<const int32_t> bits);
int64_t MaxMagnitudeBits(std::span<const int64_t> bits);

// From 0 to 1, to 0 to 255, in float as PyTorch does it. NaN gives 0.
void ScaleToBytes(std::span<const float> values, uint8_t* out);

// From three planes of `count` bytes to RGB pixels.
void Interleave(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t count,
                uint8_t* out);

// Exact conversions from 16-bit floats. `out` has room for bits.size() values.
void WidenFloat16(std::span<const uint16_t> bits, float* out);
void WidenBFloat16(std::span<const uint16_t> bits, float* out);

}  // namespace summaryd
