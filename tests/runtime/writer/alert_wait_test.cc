#include "runtime/writer/alert_wait.h"

#include <gtest/gtest.h>

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

TEST(WaitBudgetTest, NoMinuteHasMoreThanTwoSecondsOfWaits) {
  WaitBudget budget;
  std::vector<std::pair<Instant, Instant>> waits;
  for (Instant now = Instant() + 100s; now < Instant() + 700s; now += 700ms) {
    const std::optional<Instant> deadline = budget.Begin(Urgency::kNewCause, now);
    if (!deadline) continue;
    now = waits.emplace_back(now, std::min(*deadline, now + 600ms)).second;
    budget.End(now);
  }
  EXPECT_GT(waits.size(), 30);
  for (const auto& first : waits) {
    Duration sum{};
    for (const auto& [begin, end] : waits) {
      if (begin >= first.first && begin < first.first + 60s) sum += end - begin;
    }
    EXPECT_LE(sum, 2s);
  }
}

TEST(WaitBudgetTest, ThreadsThatWaitTogetherShareOneDeadline) {
  WaitBudget budget;
  const Instant start = Instant() + 100s;
  const std::optional<Instant> deadline = budget.Begin(Urgency::kNewCause, start);
  EXPECT_EQ(budget.Begin(Urgency::kNewCause, start + 500ms), deadline);
  budget.End(start + 600ms);
  budget.End(start + 1000ms);
  EXPECT_EQ(budget.Begin(Urgency::kNewCause, start + 1000ms), deadline);
}

TEST(WaitBudgetTest, FollowersLeaveTimeForANewCause) {
  WaitBudget budget;
  Instant now = Instant() + 100s;
  while (budget.Begin(Urgency::kFollower, now)) budget.End(now += 1ms);
  EXPECT_GT(budget.Begin(Urgency::kNewCause, now), now + 1400ms);
}

}  // namespace
}  // namespace summaryd
