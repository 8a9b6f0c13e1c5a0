#include "runtime/findings/skip_gate.h"

#include <gtest/gtest.h>

#include <cmath>

namespace summaryd {
namespace {

// Step N ends at time N + 1, and the scaler skips step 5 alone.
struct SkipGateCase {
  const char* name;
  const char* tag;
  int64_t step;
  double logged_at;
  double last_logged_at;
  bool excused;
};

TEST(SkipGateTest, ExcusesOnlyWhatASkippedStepExplains) {
  const std::vector<SkipGateCase> cases = {
      {.name = "within the skipped step",
       .tag = "x",
       .step = 5,
       .logged_at = 5.5,
       .last_logged_at = 4.5,
       .excused = true},
      {.name = "after it, under its number",
       .tag = "x",
       .step = 5,
       .logged_at = 6.1,
       .last_logged_at = 5.1,
       .excused = true},
      {.name = "within the step before",
       .tag = "x",
       .step = 4,
       .logged_at = 4.5,
       .last_logged_at = 3.5,
       .excused = false},
      {.name = "within a later step",
       .tag = "grad_norm",
       .step = 8,
       .logged_at = 8.5,
       .last_logged_at = 7.5,
       .excused = false},
      {.name = "an average that spans it",
       .tag = "grad_norm",
       .step = 8,
       .logged_at = 8.5,
       .last_logged_at = 0,
       .excused = true},
      {.name = "a loss that spans it",
       .tag = "val_loss",
       .step = 8,
       .logged_at = 8.5,
       .last_logged_at = 0,
       .excused = false},
      {.name = "after the last step",
       .tag = "x",
       .step = 20,
       .logged_at = 20,
       .last_logged_at = 0,
       .excused = false},
  };
  for (const SkipGateCase& test : cases) {
    SkipGate gate;
    std::vector<bool> released;
    const auto release = [&](const SkipGate::Held&, bool skipped) { released.push_back(skipped); };
    const auto hold = [&] {
      gate.Hold({.tag = test.tag,
                 .reading = Reading::Of(INFINITY),
                 .step = test.step,
                 .unix_seconds = test.logged_at,
                 .previous_unix_seconds = test.last_logged_at},
                release);
    };
    for (int step = 0; step < 10; ++step) {
      if (test.logged_at > step && test.logged_at < step + 1) hold();
      gate.OnStep(step, step + 1, /*skipped=*/step == 5, release);
    }
    if (test.logged_at > 10) hold();
    gate.Drain(HUGE_VAL, /*skipped=*/false, release);
    EXPECT_EQ(released, std::vector{test.excused}) << test.name;
  }
}

}  // namespace
}  // namespace summaryd
