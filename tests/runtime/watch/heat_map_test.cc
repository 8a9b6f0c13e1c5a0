#include "runtime/watch/heat_map.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

namespace summaryd {
namespace {

TEST(HeatMapTest, MergesALongRunButNotTheStepsAroundAnOnset) {
  constexpr int kOnset = 50'000;
  constexpr int kSpike = 20'001;
  HeatMap heat_map;
  std::map<int64_t, float> stored;
  for (int step = 0; step < 2 * kOnset; ++step) {
    const float usual = step == kSpike ? 1e9F : static_cast<float>(step);
    for (const Magnitudes& row :
         heat_map.Add(step, 0, {step < kOnset ? usual : NAN}, step >= kOnset))
      stored[row.step] = row.values.at(0);
  }
  EXPECT_LT(stored.size(), 1500);
  EXPECT_EQ(stored.lower_bound(kSpike)->second, 1e9F);
  for (int step = kOnset - 40; step < kOnset; ++step) EXPECT_EQ(stored[step], step);
  for (int step = kOnset; step < kOnset + 8; ++step) EXPECT_TRUE(std::isnan(stored[step]));
}

}  // namespace
}  // namespace summaryd
