#include "runtime/numerics/kernels.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/numerics/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace summaryd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
HWY_INLINE void AccumulateOneByOne(const T* values, size_t count, Stats& stats) {
  for (size_t i = 0; i < count; ++i) {
    const double value = values[i];
    if (std::isfinite(value)) {
      stats.min = std::min(stats.min, value);
      stats.max = std::max(stats.max, value);
      stats.sum += value;
      stats.sum_squares += value * value;
    } else if (std::isnan(value)) {
      ++stats.counts.nan;
    } else {
      ++(value > 0 ? stats.counts.pos_inf : stats.counts.neg_inf);
    }
  }
}

#if HWY_HAVE_FLOAT64

using Doubles = hn::ScalableTag<double>;

// Sums are kept in double: squares of finite floats overflow float.
HWY_INLINE auto LoadWide(const double* values) { return hn::LoadU(Doubles(), values); }
HWY_INLINE auto LoadWide(const float* values) {
  return hn::PromoteTo(Doubles(), hn::LoadU(hn::Rebind<float, Doubles>(), values));
}

// Assumes that all values are finite. If one is not, the sum shows it: then nothing is added, and
// the result is false. `count` is a multiple of four vectors of doubles.
template <typename T>
HWY_INLINE bool AccumulateIfFinite(const T* values, size_t count, Stats& stats) {
  const Doubles d;
  const hn::ScalableTag<T> narrow;
  const size_t lanes = hn::Lanes(d);
  auto low = hn::Set(narrow, values[0]);
  auto high = low;
  auto sum0 = hn::Zero(d);
  auto sum1 = sum0;
  auto squares0 = sum0;
  auto squares1 = sum0;
  auto squares2 = sum0;
  auto squares3 = sum0;
  for (size_t i = 0; i < count; i += 4 * lanes) {
    for (size_t j = 0; j < 4 * lanes; j += 2 * hn::Lanes(narrow)) {
      const auto first = hn::LoadU(narrow, values + i + j);
      const auto second = hn::LoadU(narrow, values + i + j + hn::Lanes(narrow));
      low = hn::Min(low, hn::Min(first, second));
      high = hn::Max(high, hn::Max(first, second));
    }
    const auto v0 = LoadWide(values + i);
    const auto v1 = LoadWide(values + i + lanes);
    const auto v2 = LoadWide(values + i + (2 * lanes));
    const auto v3 = LoadWide(values + i + (3 * lanes));
    sum0 = hn::Add(sum0, hn::Add(v0, v1));
    sum1 = hn::Add(sum1, hn::Add(v2, v3));
    squares0 = hn::MulAdd(v0, v0, squares0);
    squares1 = hn::MulAdd(v1, v1, squares1);
    squares2 = hn::MulAdd(v2, v2, squares2);
    squares3 = hn::MulAdd(v3, v3, squares3);
  }
  const double sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(sum0, sum1)));
  if (!std::isfinite(sum)) return false;
  const auto squares = hn::Add(hn::Add(squares0, squares1), hn::Add(squares2, squares3));
  stats.sum += sum;
  stats.sum_squares += hn::GetLane(hn::SumOfLanes(d, squares));
  stats.min = std::min<double>(stats.min, hn::GetLane(hn::MinOfLanes(narrow, low)));
  stats.max = std::max<double>(stats.max, hn::GetLane(hn::MaxOfLanes(narrow, high)));
  return true;
}

// Takes any values. `count` is a multiple of a vector of doubles.
template <typename T>
HWY_INLINE void AccumulateMasked(const T* values, size_t count, Stats& stats) {
  const Doubles d;
  const auto pos_inf = hn::Set(d, HUGE_VAL);
  const auto neg_inf = hn::Set(d, -HUGE_VAL);
  auto low = pos_inf;
  auto high = neg_inf;
  auto sum = hn::Zero(d);
  auto squares = sum;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto value = LoadWide(values + i);
    const auto finite = hn::Lt(hn::Abs(value), pos_inf);
    stats.counts.nan += hn::CountTrue(d, hn::IsNaN(value));
    stats.counts.pos_inf += hn::CountTrue(d, hn::Eq(value, pos_inf));
    stats.counts.neg_inf += hn::CountTrue(d, hn::Eq(value, neg_inf));
    low = hn::Min(low, hn::IfThenElse(finite, value, pos_inf));
    high = hn::Max(high, hn::IfThenElse(finite, value, neg_inf));
    const auto kept = hn::IfThenElseZero(finite, value);
    sum = hn::Add(sum, kept);
    squares = hn::MulAdd(kept, kept, squares);
  }
  stats.sum += hn::GetLane(hn::SumOfLanes(d, sum));
  stats.sum_squares += hn::GetLane(hn::SumOfLanes(d, squares));
  stats.min = std::min(stats.min, hn::GetLane(hn::MinOfLanes(d, low)));
  stats.max = std::max(stats.max, hn::GetLane(hn::MaxOfLanes(d, high)));
}

#endif  // HWY_HAVE_FLOAT64

template <typename T>
HWY_INLINE void AccumulateAny(const T* values, size_t count, Stats& stats) {
  stats.counts.size += count;
  size_t whole = 0;
#if HWY_HAVE_FLOAT64
  whole = count - (count % (4 * hn::Lanes(Doubles())));
  if (whole > 0 && !AccumulateIfFinite(values, whole, stats)) {
    AccumulateMasked(values, whole, stats);
  }
#endif
  AccumulateOneByOne(values + whole, count - whole, stats);
}

void AccumulateFloats(const float* values, size_t count, Stats* stats) {
  AccumulateAny(values, count, *stats);
}

void AccumulateDoubles(const double* values, size_t count, Stats* stats) {
  AccumulateAny(values, count, *stats);
}

// Sums are kept in float, two values to a lane. That is exact enough for bfloat16's 8 bits of
// precision, but only while no square nears float's limits. Otherwise it adds nothing and returns
// false.
bool AccumulateBrainFloats(const uint16_t* bits, size_t count, Stats* stats) {
#if HWY_TARGET == HWY_SCALAR
  (void)bits, (void)count, (void)stats;
  return false;
#else
  const hn::ScalableTag<float> d;
  const hn::RebindToUnsigned<decltype(d)> words;
  const hn::Repartition<uint16_t, decltype(d)> halves;
  const size_t lanes = hn::Lanes(halves);
  if (count == 0 || count % (2 * lanes) != 0) return false;
  const auto high_half = hn::Set(words, 0xFFFF0000U);
  auto low = hn::Set(d, HUGE_VALF);
  auto high = hn::Neg(low);
  auto sum0 = hn::Zero(d);
  auto sum1 = sum0;
  auto squares0 = sum0;
  auto squares1 = sum0;
  auto squares2 = sum0;
  auto squares3 = sum0;
  for (size_t i = 0; i < count; i += 2 * lanes) {
    const auto first = hn::BitCast(words, hn::LoadU(halves, bits + i));
    const auto second = hn::BitCast(words, hn::LoadU(halves, bits + i + lanes));
    const auto v0 = hn::BitCast(d, hn::ShiftLeft<16>(first));
    const auto v1 = hn::BitCast(d, hn::And(first, high_half));
    const auto v2 = hn::BitCast(d, hn::ShiftLeft<16>(second));
    const auto v3 = hn::BitCast(d, hn::And(second, high_half));
    low = hn::Min(low, hn::Min(hn::Min(v0, v1), hn::Min(v2, v3)));
    high = hn::Max(high, hn::Max(hn::Max(v0, v1), hn::Max(v2, v3)));
    sum0 = hn::Add(sum0, hn::Add(v0, v1));
    sum1 = hn::Add(sum1, hn::Add(v2, v3));
    squares0 = hn::MulAdd(v0, v0, squares0);
    squares1 = hn::MulAdd(v1, v1, squares1);
    squares2 = hn::MulAdd(v2, v2, squares2);
    squares3 = hn::MulAdd(v3, v3, squares3);
  }
  const float squares = hn::GetLane(
      hn::SumOfLanes(d, hn::Add(hn::Add(squares0, squares1), hn::Add(squares2, squares3))));
  if (!std::isfinite(squares) || squares < 1e-25F) return false;
  stats->counts.size += count;
  stats->sum += hn::GetLane(hn::SumOfLanes(d, hn::Add(sum0, sum1)));
  stats->sum_squares += squares;
  stats->min = std::min<double>(stats->min, hn::GetLane(hn::MinOfLanes(d, low)));
  stats->max = std::max<double>(stats->max, hn::GetLane(hn::MaxOfLanes(d, high)));
  return true;
#endif
}

// Without its sign, a float's bits grow with its magnitude, and NaN and Inf come last.
template <typename Bits>
HWY_INLINE Bits MaxWithoutSign(const Bits* bits, size_t count) {
  const hn::ScalableTag<Bits> d;
  const size_t lanes = hn::Lanes(d);
  constexpr Bits kMask = std::numeric_limits<Bits>::max();
  const auto mask = hn::Set(d, kMask);
  auto high0 = hn::Zero(d);
  auto high1 = high0;
  size_t i = 0;
  for (; i + (4 * lanes) <= count; i += 4 * lanes) {
    const auto at = [&](size_t n)
                        HWY_ATTR { return hn::And(hn::LoadU(d, bits + i + (n * lanes)), mask); };
    high0 = hn::Max(high0, hn::Max(at(0), at(1)));
    high1 = hn::Max(high1, hn::Max(at(2), at(3)));
  }
  std::array<Bits, hn::MaxLanes(d)> last{};
  hn::StoreU(hn::Max(high0, high1), d, last.data());
  Bits high = std::ranges::max(last);
  for (; i < count; ++i) {
    Bits value = 0;
    std::memcpy(&value, bits + i, sizeof value);
    high = std::max<Bits>(high, value & kMask);
  }
  return high;
}

int16_t MaxOf16(const int16_t* bits, size_t count) { return MaxWithoutSign(bits, count); }
int32_t MaxOf32(const int32_t* bits, size_t count) { return MaxWithoutSign(bits, count); }
int64_t MaxOf64(const int64_t* bits, size_t count) { return MaxWithoutSign(bits, count); }

void ScaleFloats(const float* values, size_t count, uint8_t* out) {
  const auto scale = [&](auto d, size_t i) HWY_ATTR {
    const auto top = hn::Set(d, 255);
    const auto scaled = hn::Mul(hn::LoadU(d, values + i), top);
    const auto clamped = hn::Min(hn::IfThenElseZero(hn::Gt(scaled, hn::Zero(d)), scaled), top);
    const hn::Rebind<uint8_t, decltype(d)> bytes;
    hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(hn::RebindToSigned<decltype(d)>(), clamped)),
               bytes, out + i);
  };
  const hn::ScalableTag<float> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) scale(d, i);
  for (; i < count; ++i) scale(hn::CappedTag<float, 1>(), i);
}

void InterleaveBytes(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t count,
                     uint8_t* out) {
  const hn::ScalableTag<uint8_t> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    hn::StoreInterleaved3(hn::LoadU(d, red + i), hn::LoadU(d, green + i), hn::LoadU(d, blue + i), d,
                          out + (3 * i));
  }
  for (; i < count; ++i) {
    out[3 * i] = red[i];
    out[(3 * i) + 1] = green[i];
    out[(3 * i) + 2] = blue[i];
  }
}

// Works on the bits: Highway's own emulation of this conversion turns NaN and Inf finite.
void WidenHalves(const uint16_t* bits, size_t count, float* out) {
  const hn::ScalableTag<float> floats;
  const hn::RebindToSigned<decltype(floats)> ints;
  const hn::Rebind<uint16_t, decltype(floats)> halves;
  const auto rebias = hn::Set(ints, (127 - 15) << 23);
  size_t i = 0;
  for (; i + hn::Lanes(floats) <= count; i += hn::Lanes(floats)) {
    const auto half = hn::PromoteTo(ints, hn::LoadU(halves, bits + i));
    const auto magnitude = hn::And(half, hn::Set(ints, 0x7FFF));
    const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
    const auto subnormal =
        hn::BitCast(ints, hn::Mul(hn::ConvertTo(floats, magnitude), hn::Set(floats, 0x1p-24F)));
    auto wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(ints, 0x0400)), subnormal, normal);
    wide = hn::IfThenElse(hn::Gt(magnitude, hn::Set(ints, 0x7BFF)), hn::Add(normal, rebias), wide);
    wide = hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(half, magnitude)));
    hn::StoreU(hn::BitCast(floats, wide), floats, out + i);
  }
  for (; i < count; ++i) out[i] = Eigen::numext::bit_cast<Eigen::half>(bits[i]);
}

void WidenBrainFloats(const uint16_t* bits, size_t count, float* out) {
  const hn::ScalableTag<float> floats;
  const hn::RebindToUnsigned<decltype(floats)> words;
  const hn::Rebind<uint16_t, decltype(floats)> halves;
  size_t i = 0;
  for (; i + hn::Lanes(floats) <= count; i += hn::Lanes(floats)) {
    const auto wide = hn::ShiftLeft<16>(hn::PromoteTo(words, hn::LoadU(halves, bits + i)));
    hn::StoreU(hn::BitCast(floats, wide), floats, out + i);
  }
  for (; i < count; ++i) out[i] = Eigen::numext::bit_cast<Eigen::bfloat16>(bits[i]);
}

}  // namespace
}  // namespace summaryd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace summaryd {

HWY_EXPORT(AccumulateFloats);
HWY_EXPORT(AccumulateDoubles);
HWY_EXPORT(AccumulateBrainFloats);
HWY_EXPORT(MaxOf16);
HWY_EXPORT(MaxOf32);
HWY_EXPORT(MaxOf64);
HWY_EXPORT(ScaleFloats);
HWY_EXPORT(InterleaveBytes);
HWY_EXPORT(WidenHalves);
HWY_EXPORT(WidenBrainFloats);

void Accumulate(std::span<const float> values, Stats& stats) {
  HWY_DYNAMIC_DISPATCH(AccumulateFloats)(values.data(), values.size(), &stats);
}

void Accumulate(std::span<const double> values, Stats& stats) {
  HWY_DYNAMIC_DISPATCH(AccumulateDoubles)(values.data(), values.size(), &stats);
}

bool TryAccumulateBFloat16(std::span<const uint16_t> bits, Stats& stats) {
  return HWY_DYNAMIC_DISPATCH(AccumulateBrainFloats)(bits.data(), bits.size(), &stats);
}

int16_t MaxMagnitudeBits(std::span<const int16_t> bits) {
  return HWY_DYNAMIC_DISPATCH(MaxOf16)(bits.data(), bits.size());
}

int32_t MaxMagnitudeBits(std::span<const int32_t> bits) {
  return HWY_DYNAMIC_DISPATCH(MaxOf32)(bits.data(), bits.size());
}

int64_t MaxMagnitudeBits(std::span<const int64_t> bits) {
  return HWY_DYNAMIC_DISPATCH(MaxOf64)(bits.data(), bits.size());
}

void ScaleToBytes(std::span<const float> values, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(ScaleFloats)(values.data(), values.size(), out);
}
void Interleave(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t count,
                uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(InterleaveBytes)(red, green, blue, count, out);
}

void WidenFloat16(std::span<const uint16_t> bits, float* out) {
  HWY_DYNAMIC_DISPATCH(WidenHalves)(bits.data(), bits.size(), out);
}

void WidenBFloat16(std::span<const uint16_t> bits, float* out) {
  HWY_DYNAMIC_DISPATCH(WidenBrainFloats)(bits.data(), bits.size(), out);
}

}  // namespace summaryd
#endif  // HWY_ONCE
