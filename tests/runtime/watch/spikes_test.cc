#include "runtime/watch/spikes.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "runtime/watch/skips.h"

namespace summaryd {
namespace {

// Its values have a mean of 2 and a deviation of 0.1.
SpikeWindow WindowOf(int count) {
  SpikeWindow window(0.1);
  for (int i = 0; i < count; ++i) window.Add(i % 2 == 0 ? 1.9 : 2.1);
  return window;
}

TEST(SpikeWindowTest, ASpikeIsSixDeviationsUpOnceThereAreEnoughValues) {
  EXPECT_FALSE(WindowOf(31).Test(100));
  const SpikeWindow window = WindowOf(32);
  EXPECT_FALSE(window.Test(2.59));
  EXPECT_FALSE(window.Test(-100));
  EXPECT_FALSE(window.Test(INFINITY));
  EXPECT_NEAR(window.Test(2.61).value_or(Spike()).usual, 2, 1e-9);
}

TEST(SpikeWindowTest, ASmallRiseOfAFlatCurveIsNone) {
  SpikeWindow window(0.1);
  for (int i = 0; i < 200; ++i) window.Add(2);
  EXPECT_FALSE(window.Test(2.19));
  EXPECT_TRUE(window.Test(2.21));
}

TEST(SpikeWindowTest, AHugeSpikeDoesNotHideTheNext) {
  SpikeWindow window = WindowOf(128);
  window.Add(1e6);
  window.Add(NAN);
  EXPECT_TRUE(window.Test(3));
}

TEST(SpikeWindowTest, ALevelThatLastsEndsBeforeItCanStallTheJob) {
  SpikeWindow window = WindowOf(128);
  int spikes = 0;
  for (; spikes < kMaxSkips && window.Test(50); ++spikes) window.Add(50);
  EXPECT_EQ(spikes, 16);
}

TEST(SkipCounterTest, CountsEverySkipInFewReportsAndTellsOneStall) {
  SkipCounter counter;
  std::vector<TaggedFinding> out;
  TaggedFinding cause;
  for (cause.step = 0; cause.step < 1000; ++cause.step)
    counter.Dropped({.for_damage = 1}, cause, out);
  counter.Updated(1000, 0, out);
  uint64_t counted = 0;
  std::vector<int64_t> stall_steps;
  for (const TaggedFinding& one : out) {
    if (one.finding.harm == Harm::kStalled) {
      stall_steps.push_back(one.step);
    } else {
      counted += one.finding.skips.total();
    }
  }
  EXPECT_EQ(counted, 1000);
  EXPECT_LT(out.size(), 110);
  EXPECT_EQ(stall_steps, (std::vector<int64_t>{0, 1000}));
  EXPECT_TRUE(out.back().finding.recovered);
}

}  // namespace
}  // namespace summaryd
