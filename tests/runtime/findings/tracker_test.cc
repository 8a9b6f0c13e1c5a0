#include "runtime/findings/tracker.h"

#include "tests/support/testing.h"

namespace summaryd {
namespace {

class TrackerTest : public testing::Test {
 protected:
  // An empty finding stands for none.
  Finding Log(TagHealth& tag, double value, double seconds = 0) {
    return Track(tag, Reading::Of(value), step_ += 10, seconds).value_or(Finding());
  }

  int64_t step_ = 0;
  TagHealth loss_;
  TagHealth other_;
};

TEST_F(TrackerTest, TenThousandBadStepsMakeAHundredAndSevenFindings) {
  int findings = 0;
  for (int i = 0; i < 10'000; ++i) findings += Log(loss_, NAN).occurrences > 0 ? 1 : 0;
  EXPECT_EQ(findings, 107);
}

TEST_F(TrackerTest, ScatteredBadValuesMakeFewFindingsUntilAStreakIsLonger) {
  int findings = 0;
  for (int i = 0; i < 1000; ++i)
    findings += Log(loss_, i % 2 == 0 ? NAN : 1).occurrences > 0 ? 1 : 0;
  EXPECT_EQ(findings, 9);
  EXPECT_EQ(Log(loss_, NAN).occurrences, 0);
  const Finding second = Log(loss_, NAN);
  EXPECT_EQ(second.streaks.back().length, 2);
  EXPECT_EQ(second.streaks.back().start_step, step_ - 10);
}

TEST_F(TrackerTest, ReportsANewKindAtOnce) {
  for (int i = 0; i < 200; ++i) Log(loss_, INFINITY);
  EXPECT_EQ(Log(loss_, INFINITY).occurrences, 0);
  EXPECT_EQ(Log(loss_, NAN).occurrences, 202);
}

TEST_F(TrackerTest, CountsAStreakForEachSetOfKinds) {
  for (const double value : {-INFINITY, INFINITY, NAN}) Log(loss_, value);
  const std::vector<Streak> streaks = Log(loss_, NAN).streaks;
  EXPECT_EQ(streaks[kNan - 1].length, 2);
  EXPECT_EQ(streaks[(kNan | kPosInf) - 1].length, 3);
  EXPECT_EQ(streaks[kNegInf - 1].length, 0);
  EXPECT_EQ(streaks.back().length, 4);
}

TEST_F(TrackerTest, ALastingTagIsReportedEachMinuteAndWhenAKindIsGone) {
  Log(loss_, NAN);
  for (int i = 0; i < 300; ++i) Log(loss_, -INFINITY);
  EXPECT_TRUE(Log(loss_, -INFINITY, 30).receded);
  EXPECT_EQ(Log(loss_, -INFINITY, 89).occurrences, 0);
  EXPECT_GT(Log(loss_, -INFINITY, 90).occurrences, 0);
}

TEST_F(TrackerTest, AFlappingTagMustStayFiniteForTwiceItsGap) {
  for (const int start : {0, 3600}) {
    Log(loss_, NAN, start);
    for (int i = 0; i < 9; ++i) Log(loss_, 1, start);
    ASSERT_TRUE(Log(loss_, 1, start + 60).recovered) << start;
  }
  Log(loss_, NAN, 7200);
  for (int i = 0; i < 20; ++i) EXPECT_FALSE(Log(loss_, 1, 7200 + 7200).recovered);
  EXPECT_TRUE(Log(loss_, 1, 7200 + 7680).recovered);
}

TEST_F(TrackerTest, AWatchStartsAgainAtAnyEarlierStep) {
  const Reading finite = {.counts = {}, .value = 1, .scalar = false, .order = 1};
  for (int step = 0; step < 20; ++step) Track(loss_, finite, step, 0);
  Track(loss_, Reading::Of(NAN), 20, 0);
  EXPECT_TRUE(Track(loss_, finite, 2, 0).value_or(Finding()).recovered);
  const Finding onset = Track(loss_, Reading::Of(NAN), 3, 0).value_or(Finding());
  EXPECT_TRUE(onset.restarted);
  EXPECT_EQ(onset.recent.size(), 1);
}

TEST_F(TrackerTest, AHealthyWeekResetsTheHold) {
  for (int start = 0; start < 20 * 8 * 86400; start += 8 * 86400) {
    Log(loss_, NAN, start);
    for (int i = 0; i < 9; ++i) Log(loss_, 1, start);
    ASSERT_TRUE(Log(loss_, 1, start + 30).recovered) << start;
  }
}

TEST_F(TrackerTest, KeepsTheLastEightFiniteValuesInOrder) {
  for (int i = 1; i <= 11; ++i) Log(loss_, i);
  const std::vector<Sample> recent = Log(loss_, NAN).recent;
  ASSERT_EQ(recent.size(), 8);
  EXPECT_EQ(recent.front().value, 4);
  EXPECT_EQ(recent.back().step, 110);
}

TEST_F(TrackerTest, ExcusesInfOnlyFromTheStart) {
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(Log(loss_, INFINITY).inf_from_start);
  Log(loss_, 1);
  const Finding relapse = Log(loss_, INFINITY);
  EXPECT_EQ(relapse.occurrences, 5);
  EXPECT_FALSE(relapse.inf_from_start);
  EXPECT_FALSE(Log(other_, NAN).inf_from_start);
}

TEST_F(TrackerTest, RecoveryTakesBothValuesAndTimeThatDoubles) {
  Log(loss_, NAN, 0);
  for (int i = 0; i < 9; ++i) EXPECT_FALSE(Log(loss_, 1, 100).recovered);
  EXPECT_TRUE(Log(loss_, 1, 100).recovered);

  EXPECT_EQ(Log(loss_, NAN, 100).occurrences, 1);
  for (int i = 0; i < 50; ++i) EXPECT_FALSE(Log(loss_, 1, 159).recovered);
  EXPECT_TRUE(Log(loss_, 1, 160).recovered);
}

TEST_F(TrackerTest, TellsWhetherATagHadTwoFiniteStepsSinceAnotherWentBad) {
  for (int i = 0; i < 7; ++i) Log(loss_, 1);
  const uint64_t onset = Log(other_, NAN).timing.order;
  TagHealth one_step = loss_;
  for (int i = 0; i < 3; ++i) Track(one_step, Reading::Of(1), /*step=*/1000, 0);
  EXPECT_LT(Log(one_step, NAN).timing.finite_after_order, onset);
  for (int i = 0; i < 2; ++i) Log(loss_, 1);
  EXPECT_GE(Log(loss_, NAN).timing.finite_after_order, onset);
}

}  // namespace
}  // namespace summaryd
