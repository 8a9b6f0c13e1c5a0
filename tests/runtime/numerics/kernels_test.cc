// Properties of the kernels against plain references, on every target that this CPU supports.
#include "runtime/numerics/kernels.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <rapidcheck.h>

#include <Eigen/Core>
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "runtime/numerics/blocks.h"
#include "runtime/numerics/default_buckets.h"

namespace summaryd {
namespace {

class KernelsTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(EveryTarget, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) {
                           return std::string(hwy::TargetName(target.param));
                         });

// Ordinary values of any length, with some number of special ones and of arbitrary bit patterns.
template <typename T>
std::vector<T> DrawValues() {
  using Limits = std::numeric_limits<T>;
  const std::vector<T> special = {Limits::quiet_NaN(),
                                  -Limits::signaling_NaN(),
                                  Limits::infinity(),
                                  -Limits::infinity(),
                                  Limits::max(),
                                  Limits::lowest(),
                                  Limits::denorm_min(),
                                  -Limits::denorm_min(),
                                  0,
                                  T{-0.0}};
  std::mt19937_64 random(*rc::gen::arbitrary<uint64_t>());
  std::vector<T> values(*rc::gen::inRange<size_t>(0, 5000));
  std::normal_distribution<T> normal(*rc::gen::element<T>(-50, 0, 50));
  std::ranges::generate(values, [&] { return normal(random); });
  for (int odd = values.empty() ? 0 : *rc::gen::element(0, 1, 3, 5000); odd > 0; --odd) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    values[random() % values.size()] = random() % 2 == 0
                                           ? special[random() % special.size()]
                                           : std::bit_cast<T>(static_cast<Bits>(random()));
  }
  return values;
}

template <typename T>
void AssertMatchesReference(const Stats& stats, const std::vector<T>& values) {
  Stats expected;
  expected.counts.size = values.size();
  long double sum = 0;
  long double magnitude = 0;
  long double squares = 0;
  for (const double value : values) {
    if (std::isnan(value)) ++expected.counts.nan;
    if (std::isinf(value)) ++(value > 0 ? expected.counts.pos_inf : expected.counts.neg_inf);
    if (!std::isfinite(value)) continue;
    expected.min = std::min(expected.min, value);
    expected.max = std::max(expected.max, value);
    sum += value;
    magnitude += std::abs(value);
    squares += static_cast<long double>(value) * value;
  }
  RC_ASSERT(Describe(stats.counts) == Describe(expected.counts));
  RC_ASSERT(stats.min == expected.min);
  RC_ASSERT(stats.max == expected.max);
  // Beyond that, a sum in double may overflow.
  if (magnitude < 1e300) RC_ASSERT(std::abs(stats.sum - sum) <= 1e-12 * magnitude);
  if (squares < 1e300)
    RC_ASSERT(std::abs(stats.sum_squares - squares) <= (1e-12 * squares) + 1e-300);
}

template <typename T>
void StatsProperty() {
  const std::vector<T> values = DrawValues<T>();
  const size_t cut = *rc::gen::inRange<size_t>(0, values.size() + 1);
  Stats stats;
  Accumulate(std::span(values).first(cut), stats);
  Accumulate(std::span(values).subspan(cut), stats);
  AssertMatchesReference(stats, values);
}

TEST_P(KernelsTest, StatsOfFloatsMatchTheReference) {
  EXPECT_TRUE(rc::check(StatsProperty<float>));
}
TEST_P(KernelsTest, StatsOfDoublesMatchTheReference) {
  EXPECT_TRUE(rc::check(StatsProperty<double>));
}

TEST_P(KernelsTest, FindsOneBadValueInAnyPlace) {
  for (size_t at = 0; at < 150; ++at) {
    std::vector<float> values(150, 1);
    values[at] = NAN;
    Stats stats;
    Accumulate(values, stats);
    ASSERT_EQ(stats.counts, (Counts{.nan = 1, .size = 150})) << at;
    ASSERT_EQ(stats.sum, 149) << at;
  }
}

template <typename Narrow>
void ExpectWidensAll(void (*widen)(std::span<const uint16_t>, float*)) {
  std::vector<uint16_t> bits(65536 + 3);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> wide(bits.size());
  widen(bits, wide.data());
  for (size_t i = 0; i < bits.size(); ++i) {
    const float expected = Eigen::numext::bit_cast<Narrow>(bits[i]);
    ASSERT_TRUE(std::isnan(expected)
                    ? std::isnan(wide[i])
                    : std::bit_cast<uint32_t>(wide[i]) == std::bit_cast<uint32_t>(expected))
        << bits[i];
  }
}

TEST_P(KernelsTest, WidensEverySixteenBitFloatExactly) {
  ExpectWidensAll<Eigen::half>(WidenFloat16);
  ExpectWidensAll<Eigen::bfloat16>(WidenBFloat16);
}

TEST_P(KernelsTest, StatsDoNotDependOnTheLayout) {
  EXPECT_TRUE(rc::check([] {
    const std::vector<float> values = DrawValues<float>();
    RC_PRE(!values.empty());
    // Rows of any stride, some of them overlapping, repeated or backwards.
    const auto size = std::ssize(values);
    const int64_t step = *rc::gen::inRange<int64_t>(1, 4);
    const int64_t columns = *rc::gen::inRange<int64_t>(1, ((size - 1) / step) + 2);
    const int64_t rows = *rc::gen::inRange<int64_t>(1, 5);
    const int64_t pitch =
        *rc::gen::inRange<int64_t>(0, ((size - 1 - ((columns - 1) * step)) / rows) + 1);
    std::vector<float> picked;
    picked.reserve(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i)
      picked.push_back(values[(i / columns * pitch) + (i % columns * step)]);
    const TensorView view = {.data = &values[(rows - 1) * pitch],
                             .type = DataType::kFloat32,
                             .dimensions = {{.size = rows, .stride_bytes = -4 * pitch},
                                            {.size = columns, .stride_bytes = 4 * step}}};
    AssertMatchesReference(ComputeStats(view), picked);
  }));
}

template <typename T, typename Drawn>
void MagnitudeProperty(DataType type) {
  std::vector<T> values;
  double expected = 0;
  for (const Drawn value : DrawValues<Drawn>()) {
    const auto magnitude = std::abs(static_cast<double>(values.emplace_back(value)));
    expected = std::isnan(magnitude) ? magnitude : std::max(expected, magnitude);
  }
  const double found =
      MaxMagnitude({.data = values.data(),
                    .type = type,
                    .dimensions = {{.size = std::ssize(values), .stride_bytes = sizeof(T)}}});
  RC_ASSERT((std::isnan(expected) ? std::isnan(found) : found == expected));
}

TEST_P(KernelsTest, TheFiniteCheckGivesTheLargestMagnitudeOfEachType) {
  EXPECT_TRUE(rc::check([] {
    MagnitudeProperty<double, double>(DataType::kFloat64);
    MagnitudeProperty<float, float>(DataType::kFloat32);
    MagnitudeProperty<Eigen::half, float>(DataType::kFloat16);
    MagnitudeProperty<Eigen::bfloat16, float>(DataType::kBFloat16);
  }));
}

TEST_P(KernelsTest, StatsOfBFloat16MatchThoseOfItsWidenedValues) {
  EXPECT_TRUE(rc::check([] {
    const float scale = *rc::gen::element(1e-30F, 1e-15F, 1.0F, 1e17F, 1e30F);
    std::vector<Eigen::bfloat16> values;
    std::vector<float> wide;
    for (const float value : DrawValues<float>())
      wide.push_back(values.emplace_back(value * scale));
    Stats expected;
    Accumulate(wide, expected);
    const Stats stats =
        ComputeStats({.data = values.data(),
                      .type = DataType::kBFloat16,
                      .dimensions = {{.size = std::ssize(values), .stride_bytes = 2}}});
    RC_ASSERT(Describe(stats.counts) == Describe(expected.counts));
    RC_ASSERT(std::pair(stats.min, stats.max) == std::pair(expected.min, expected.max));
    RC_ASSERT(std::abs(stats.sum - expected.sum) <= 1e-4 * std::sqrt(expected.sum_squares));
    RC_ASSERT(std::abs(stats.sum_squares - expected.sum_squares) <= 1e-5 * expected.sum_squares);
  }));
}

template <typename T>
void BucketsProperty() {
  const std::span<const double> edges = DefaultEdges();
  std::vector<T> values = DrawValues<T>();
  for (const double edge : edges) {
    const auto near = static_cast<T>(edge);
    values.insert(values.end(),
                  {near, std::nextafter(near, T{INFINITY}), std::nextafter(near, T{-INFINITY})});
  }
  std::vector<uint64_t> expected(edges.size() + 1);
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    ++expected[std::ranges::upper_bound(edges, value) - edges.begin() -
               (value == edges.back() ? 1 : 0)];
  }
  DefaultBucketCounter counter;
  counter.Add(values);
  RC_ASSERT(counter.Finish() == expected);
}

TEST(DefaultBucketsTest, MatchABinarySearch) {
  EXPECT_TRUE(rc::check(BucketsProperty<float>));
  EXPECT_TRUE(rc::check(BucketsProperty<double>));
}

TEST(DefaultBucketsTest, HavePyTorchsEdges) {
  ASSERT_EQ(DefaultEdges().size(), 1549);
  EXPECT_EQ(DefaultEdges().back(), 9.920775621859783e19);
}

}  // namespace
}  // namespace summaryd
