#include "summaryd/provider/sampler.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "summaryd/provider/run_series.h"

namespace summaryd {
namespace {

std::map<int64_t, float> SampleOf(int count, const std::function<double(int)>& value,
                                  size_t most = 1000) {
  Sampler<ScalarPoint> sampler(1000);
  for (int step = 0; step < count; ++step)
    sampler.Add({.step = step, .value = static_cast<float>(value(step))});
  std::map<int64_t, float> points;
  for (const ScalarPoint& point : sampler.Sample(most)) points[point.step] = point.value;
  EXPECT_LE(points.size(), most);
  return points;
}

double MeanOf(const std::map<int64_t, float>& points) {
  double sum = 0;
  for (const auto& [step, value] : points) sum += value;
  return sum / static_cast<double>(points.size());
}

TEST(SamplerTest, AShortSeriesIsWhole) {
  EXPECT_EQ(SampleOf(1000, [](int step) { return step % 7 == 0 ? NAN : 1; }).size(), 1000);
}

TEST(SamplerTest, KeepsASpikeAnInfAndANanThatAreNeighbours) {
  const std::map<int, double> odd = {
      {500'001, 9}, {500'002, INFINITY}, {500'003, NAN}, {900'001, -9}};
  for (const size_t most : {1000, 51}) {
    const auto points = SampleOf(
        1'000'000,
        [&](int step) {
          return odd.contains(step) ? odd.at(step)
                                    : std::exp(-step / 1e5) + (0.01 * std::sin(step));
        },
        most);
    for (const auto& [step, value] : odd) EXPECT_TRUE(points.contains(step)) << step;
  }
}

TEST(SamplerTest, NeitherAPeriodNorALongTailMovesTheMean) {
  EXPECT_NEAR(MeanOf(SampleOf(1 << 20, [](int step) { return step % 2; })), 0.5, 0.06);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  std::lognormal_distribution<double> noise(0, 0.72);
  for (const int count : {1400, 10'000, 1'000'000})
    EXPECT_NEAR(MeanOf(SampleOf(count, [&](int) { return noise(random); })), 1.3, 0.15) << count;
}

TEST(SamplerTest, WithTooManyBadPointsEachStretchShowsOne) {
  const auto points = SampleOf(1'000'000, [](int step) {
    if (step % 300 == 7) return std::nan("");
    return step % 300 == 8 ? 100 : 1 + (0.01 * std::sin(step));
  });
  for (int begin = 0; begin < 1'000'000; begin += 20'000) {
    const auto stretch =
        std::ranges::subrange(points.lower_bound(begin), points.lower_bound(begin + 20'000));
    EXPECT_TRUE(std::ranges::any_of(stretch, [](const auto& x) { return std::isnan(x.second); }));
    EXPECT_TRUE(std::ranges::any_of(stretch, [](const auto& x) { return x.second == 100; }));
  }
  EXPECT_TRUE(points.contains(7));
}

TEST(SamplerTest, ADivergedRunKeepsTheDetailOfItsHealthyPart) {
  const auto points = SampleOf(100'000, [](int step) { return step < 50'001 ? 1 : NAN; });
  EXPECT_GT(std::distance(points.begin(), points.find(50'001)), 375);  // Half of the fewest cells.
  EXPECT_TRUE(points.contains(50'001) && points.contains(99'999));
}

TEST(SamplerTest, StepsThatGoBackLeaveOnlyTruePointsInOrder) {
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  Sampler<ScalarPoint> sampler(20);
  std::map<int64_t, double> truth;
  for (int64_t i = 0, step = 0; i < 20'000; ++i, ++step) {
    if (random() % 100 == 0) step -= static_cast<int64_t>(random() % 150);
    truth.erase(truth.lower_bound(step), truth.end());
    truth[step] = static_cast<double>(i);
    sampler.Add({.step = step,
                 .wall_time = truth[step],
                 .value = i % 97 == 0 ? NAN : static_cast<float>(random() % 9)});
    const std::vector<ScalarPoint> sample = sampler.Sample(1 + (i % 30));
    ASSERT_EQ(sample.back().step, step);
    for (const ScalarPoint& point : sample) ASSERT_EQ(truth.at(point.step), point.wall_time);
  }
}

}  // namespace
}  // namespace summaryd
