#include "runtime/numerics/kernels.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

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
HWY_EXPORT(WidenHalves);
HWY_EXPORT(WidenBrainFloats);

void Accumulate(std::span<const float> values, Stats& stats) {
  HWY_DYNAMIC_DISPATCH(AccumulateFloats)(values.data(), values.size(), &stats);
}

void Accumulate(std::span<const double> values, Stats& stats) {
  HWY_DYNAMIC_DISPATCH(AccumulateDoubles)(values.data(), values.size(), &stats);
}

void WidenFloat16(std::span<const uint16_t> bits, float* out) {
  HWY_DYNAMIC_DISPATCH(WidenHalves)(bits.data(), bits.size(), out);
}

void WidenBFloat16(std::span<const uint16_t> bits, float* out) {
  HWY_DYNAMIC_DISPATCH(WidenBrainFloats)(bits.data(), bits.size(), out);
}

}  // namespace summaryd
#endif  // HWY_ONCE
