#include "runtime/findings/tracker.h"

#include "tests/support/testing.h"

namespace summaryd {
namespace {

class TrackerTest : public testing::Test {
 protected:
  // An empty finding stands for none.
  Finding Log(TagHealth& tag, double value, double seconds = 0) {
    return tracker_.Observe(tag, CountsOf(value), /*scalar=*/true, step_ += 10, seconds)
        .value_or(Finding());
  }

  FindingTracker tracker_;
  int64_t step_ = 0;
  TagHealth loss_;
  TagHealth other_;
};

TEST_F(TrackerTest, TenThousandBadStepsMakeFourteenFindings) {
  int findings = 0;
  for (int i = 0; i < 10'000; ++i) findings += Log(loss_, NAN).occurrences > 0 ? 1 : 0;
  EXPECT_EQ(findings, 14);
}

TEST_F(TrackerTest, ReportsANewKindAtOnce) {
  for (int i = 0; i < 4; ++i) Log(loss_, INFINITY);
  EXPECT_EQ(Log(loss_, INFINITY).occurrences, 0);
  EXPECT_EQ(Log(loss_, NAN).occurrences, 6);
}

TEST_F(TrackerTest, ExcusesInfOnlyFromTheStart) {
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Log(loss_, INFINITY).inf_from_start, i != 2);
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

TEST_F(TrackerTest, CountsTheFiniteStepsSinceAnotherTagWentBad) {
  for (int i = 0; i < 7; ++i) Log(loss_, 1);
  Log(other_, NAN);
  for (int i = 0; i < 3; ++i) Log(loss_, 1);
  EXPECT_EQ(Log(loss_, NAN).finite_steps_since_onset, 20);
}

}  // namespace
}  // namespace summaryd
