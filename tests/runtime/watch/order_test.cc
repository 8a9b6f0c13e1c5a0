#include "runtime/watch/order.h"

#include <gmock/gmock.h>

#include "runtime/watch/schedule.h"
#include "runtime/watch/step_numbers.h"

namespace summaryd {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(OrderTest, ATracedCheckGoesByItsPositionAndTheBlamedOneGoesFirst) {
  const std::vector<Moment> moments = {{.order = 105, .phase = Phase::kForward},
                                       {.position = 2, .phase = Phase::kForward},
                                       {.order = 105, .phase = Phase::kForward, .blamed = true}};
  EXPECT_THAT(InExecutionOrder(moments, 100),
              ElementsAre(FieldsAre(1, 102), FieldsAre(2, 105), FieldsAre(0, 105)));
}

TEST(OrderTest, ALateLossGoesBeforeTheBackwardPassAndStateGoesLast) {
  const std::vector<Moment> moments = {{.order = 1, .phase = Phase::kUpdate, .at_start = true},
                                       {.order = 2, .phase = Phase::kForward, .is_last = true},
                                       {.order = 5, .phase = Phase::kBackward},
                                       {.order = 9, .phase = Phase::kLoss, .is_late = true}};
  EXPECT_THAT(InExecutionOrder(moments, 0),
              ElementsAre(FieldsAre(0, 1), FieldsAre(3, 5), FieldsAre(2, 5), FieldsAre(1, 5)));
}

TEST(OrderTest, HarmlessValuesLeaveRoomForDamage) {
  EXPECT_LT(MaxBadChecks(Phase::kForward, true), MaxBadChecks(Phase::kForward, false));
  EXPECT_LT(MaxBadChecks(Phase::kForward, false), MaxBadChecks(Phase::kLoss, false));
}

TEST(ScheduleTest, LayerChecksBecomeRareExceptAroundASpike) {
  EXPECT_TRUE(ChecksLayers(99, std::nullopt, kFirstSteps, false));
  EXPECT_FALSE(ChecksLayers(101, std::nullopt, kFirstSteps, false));
  EXPECT_TRUE(ChecksLayers(120, std::nullopt, kFirstSteps, false));
  EXPECT_TRUE(ChecksLayers(101, std::nullopt, kFirstSteps, true));
  EXPECT_TRUE(ChecksLayers(101, std::nullopt, std::nullopt, false));
  EXPECT_FALSE(ChecksLayers(1, 2, std::nullopt, true));
}

TEST(StepNumbersTest, TakesTheJobsNumbersOnlyIfTheyAdvanceWithTheSteps) {
  for (const auto& [stride, expected] : {std::pair(1, 503), std::pair(32, 3)}) {
    StepNumbers numbers;
    for (int step = 0; step < 3; ++step) {
      numbers.Follow(500 + (step * stride), 0);
      numbers.End();
    }
    EXPECT_EQ(numbers.next(), expected);
    EXPECT_EQ(numbers.count(), 3);
  }
}

}  // namespace
}  // namespace summaryd
