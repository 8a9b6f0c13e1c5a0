#include "runtime/watch/spikes.h"

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "runtime/watch/skips.h"

namespace summaryd {
namespace {

// Its values have a median of 2 and a spread of 0.1.
SpikeWindow WindowOf(int count) {
  SpikeWindow window(0.1);
  for (int i = 0; i < count; ++i) window.Add(2 + (((i % 3) - 1) * 0.1 / 1.4826));
  return window;
}

// The steps among the first 4,000 at which the curve has a spike.
std::vector<int> SpikesOf(const std::function<double(int)>& curve, double least_rise = 0.1) {
  SpikeWindow window(least_rise);
  std::vector<int> steps;
  for (int step = 0; step < 4000; ++step) {
    const double value = curve(step);
    if (window.Test(value)) steps.push_back(step);
    window.Add(value);
  }
  return steps;
}

class Dice {
 public:
  bool OneIn(int count) { return Uniform() * count < 1; }
  double Near(double level) { return level * (0.8 + (0.4 * Uniform())); }
  // As the size of a hinge's violation is.
  double Exponential() { return -std::log(Uniform()); }

 private:
  double Uniform() { return (static_cast<double>(random_()) + 0.5) / 0x1p32; }

  std::seed_seq seed_ = {1};
  std::mt19937 random_{seed_};
};

TEST(SpikeWindowTest, ASpikeIsSixSpreadsUpOnceThereAreEnoughValues) {
  EXPECT_FALSE(WindowOf(31).Test(100));
  const SpikeWindow window = WindowOf(32);
  EXPECT_FALSE(window.Test(2.59));
  EXPECT_FALSE(window.Test(-100));
  EXPECT_FALSE(window.Test(INFINITY));
  EXPECT_NEAR(window.Test(2.61).value_or(Spike()).usual, 2, 1e-9);
}

TEST(SpikeWindowTest, ValuesThatAreOftenZeroHaveOnlyTheirRealSpikes) {
  Dice dice;
  for (const double least_rise : {0.1, 2.0}) {  // A loss's, and a gradient norm's.
    for (const int period : {2, 3, 10, 20, 100}) {
      for (const bool is_random : {false, true}) {
        const auto curve = [&](int step) {
          if (step == 801 || step == 3001) return 50.0;
          const bool is_hard = is_random ? dice.OneIn(period) : step % period == 0;
          return step >= 200 && is_hard ? dice.Near(0.5) : 0;
        };
        EXPECT_THAT(SpikesOf(curve, least_rise), testing::ElementsAre(801, 3001)) << period;
      }
    }
  }
}

TEST(SpikeWindowTest, ALongTailAmongZerosHasFewSpikes) {
  Dice dice;
  // Of 400 values that are not 0.
  EXPECT_LE(SpikesOf([&](int) { return dice.OneIn(10) ? dice.Exponential() : 0; }).size(), 4);
}

TEST(SpikeWindowTest, ZerosAloneGiveNoScale) {
  EXPECT_THAT(SpikesOf([](int step) { return step < 1000 ? 0 : 1e6; }), testing::IsEmpty());
}

TEST(SpikeWindowTest, RisesAboveAConstantAreLearnedAfterFour) {
  for (const int period : {3, 10, 20}) {
    const auto curve = [&](int step) { return step >= 300 && step % period == 0 ? 0.6 : 0.1; };
    EXPECT_EQ(SpikesOf(curve).size(), 4) << period;
  }
}

TEST(SpikeWindowTest, ASecondLevelIsLearnedAndHidesNoSpike) {
  Dice dice;
  for (const auto& [period, start, spikes] :
       {std::tuple(2, 300, 16), {4, 300, 20}, {6, 300, 20}, {4, 0, 0}, {10, 0, 0}}) {
    const std::vector<int> found = SpikesOf([&](int step) {
      if (step == 3001) return 200.0;
      return dice.Near(step >= start && step % period == 0 ? 5 : 0.2);
    });
    ASSERT_EQ(found.size(), spikes + 1) << period << " from " << start;
    EXPECT_EQ(found.back(), 3001);
  }
}

TEST(SpikeWindowTest, ARareLevelThatIsThereFromTheStartHasFewSpikes) {
  Dice dice;
  // Of 200 values at that level.
  EXPECT_LE(SpikesOf([&](int step) { return dice.Near(step % 20 == 0 ? 5 : 0.2); }).size(), 4);
}

TEST(SpikeWindowTest, HardBatchesAreLearnedHoweverEasyTheOthersHaveBecome) {
  Dice dice;
  const auto curve = [&](int step) {
    return dice.Near(step >= 1000 && step % 4 == 0 ? 0.5 : std::exp(-std::min(step, 500) / 40.0));
  };
  EXPECT_EQ(SpikesOf(curve).size(), 20);
}

TEST(SpikeWindowTest, GarbageThatIsRareOrHugeIsNeverLearned) {
  Dice dice;
  for (const auto& [period, level] : {std::pair(10, 8.0), {4, 1000.0}}) {
    const auto curve = [&](int step) {
      return dice.Near(step >= 400 && step % period == 0 ? level : 1);
    };
    EXPECT_EQ(SpikesOf(curve).size(), 3600 / period);
  }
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

// What a counter says of the share of skips, each as its step and its counts.
std::vector<std::string> SharesOf(int steps, const std::function<Skips(int64_t)>& skips_at) {
  SkipCounter counter;
  std::vector<TaggedFinding> out;
  for (TaggedFinding cause; cause.step < steps; ++cause.step) {
    if (const Skips skips = skips_at(cause.step); skips.total() > 0) {
      counter.Dropped(skips, cause, out);
    } else {
      counter.Updated(cause.step, 0, out);
    }
  }
  std::vector<std::string> lines;
  for (const auto& [tag, step, seconds, finding] : out) {
    const Skips& skips = finding.skips;
    if (skips.of_updates == 0) continue;
    lines.push_back(finding.recovered ? absl::StrFormat("%d: fell", step)
                                      : absl::StrFormat("%d: %d+%d of %d", step, skips.for_damage,
                                                        skips.for_spikes, skips.of_updates));
  }
  return lines;
}

TEST(SkipCounterTest, TellsOnceOfAShareThatStaysHighAndThenOfItsFall) {
  const auto skips_at = [](int64_t step) {
    if (step < 200 || step >= 1000) return Skips();
    return Skips{.for_damage = step % 8 == 0 ? 1U : 0U, .for_spikes = step % 8 == 4 ? 1U : 0U};
  };
  EXPECT_THAT(SharesOf(2000, skips_at), testing::ElementsAre("297: 13+12 of 100", "1056: fell"));
}

TEST(SkipCounterTest, ALowShareAStreakAndAStallAreNoHighShare) {
  for (const auto& is_skipped : std::initializer_list<std::function<bool(int64_t)>>{
           [](int64_t step) { return step % 5 == 0; }, [](int64_t step) { return step < 29; },
           [](int64_t step) { return step < 60 && step != 5 && step != 55; }}) {
    EXPECT_THAT(
        SharesOf(500,
                 [&](int64_t step) { return Skips{.for_damage = is_skipped(step) ? 1U : 0U}; }),
        testing::IsEmpty());
  }
}

}  // namespace
}  // namespace summaryd
