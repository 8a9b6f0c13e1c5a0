#include "summaryd/alerts/value_monitor.h"

#include <cmath>
#include <random>

#include "summaryd/config/config_file.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;

// The steps at which a rule complains of `values`, and the negated ones at which they recover.
std::vector<int64_t> Breaches(const std::string& rule, int64_t steps,
                              const std::function<double(int64_t)>& values, bool held = false) {
  const Config config = ParseConfig("rule = {" + rule + "}", "").config;
  ValueMonitor monitor(config.rules, "run", [&](Reason reason, const std::string&) {
    return held && reason == v1::Incident::REASON_BOUND;
  });
  std::vector<int64_t> found;
  for (int64_t step = 0; step < steps; ++step) {
    v1::Record record = ScalarAt(step);
    record.set_scalar(values(step));
    // As in the daemon, the fast path comes first.
    const PlainScalar plain = {.tag = record.tag(),
                               .step = step,
                               .wall_time_unix_seconds = record.wall_time_unix_seconds(),
                               .value = record.scalar()};
    if (monitor.TryObserve(plain, [] { return true; })) continue;
    monitor.Observe(
        record, [&](const Breach& breach) { found.push_back(breach.recovered ? -step : step); });
  }
  return found;
}

TEST(ValueMonitorTest, ABoundIncludesItsEdgesAndNeedsItsStreak) {
  const std::vector<double> values = {0, 10, 11, 5, -1, NAN, 12, 13, 5};
  const auto at = [&](int64_t step) { return values[step]; };
  EXPECT_THAT(Breaches("on = 'bound', min = 0, max = 10", 5, at), ElementsAre(2, 4));
  EXPECT_THAT(Breaches("on = 'bound', min = 0, max = 10, in_a_row = 3", 9, at), ElementsAre(7));
}

TEST(ValueMonitorTest, ATagThatAnEarlierDaemonHeldCanRecover) {
  const auto healthy = [](int64_t) { return 1.0; };
  EXPECT_THAT(Breaches("on = 'bound', max = 10", 50, healthy, /*held=*/true), ElementsAre(-9));
  EXPECT_THAT(Breaches("on = 'quiet'", 50, healthy, /*held=*/true), ElementsAre(-9));
}

TEST(ValueMonitorTest, OrdinaryCurvesHaveNoSpikes) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  std::normal_distribution<double> noise;
  for (const auto& curve : std::initializer_list<std::function<double(int64_t)>>{
           [&](int64_t) { return noise(random); },
           [&](int64_t step) { return 10 * std::exp((-step / 300.0) + (0.2 * noise(random))); },
           [&](int64_t step) { return static_cast<double>(step); },
           [&](int64_t step) { return step % 3 == 0 ? 1.0 : 0.0; }, [](int64_t) { return 0.0; }}) {
    EXPECT_THAT(Breaches("on = 'spike'", 50'000, curve), ElementsAre());
  }
}

TEST(ValueMonitorTest, ASpikeIsFoundAtAnyScaleAndInItsDirection) {
  for (const double scale : {1e-30, 1.0, 1e30}) {
    const auto loss = [&](int64_t step) {
      if (step == 100 || step == 200) return scale * (step == 100 ? 6 : 0.1);
      return scale * (2 + (0.1 * std::sin(step)));
    };
    EXPECT_THAT(Breaches("on = 'spike'", 210, loss), ElementsAre(100, -130));
    EXPECT_THAT(Breaches("on = 'spike', direction = 'down'", 210, loss), ElementsAre(200));
    EXPECT_THAT(Breaches("on = 'spike', factor = 100", 210, loss), ElementsAre());
  }
}

TEST(ValueMonitorTest, ALongStreakOfSpikesIsCounted) {
  const auto level = [](int64_t step) { return step < 100 ? 1.0 : 1e6; };
  EXPECT_EQ(Breaches("on = 'spike', in_a_row = 40", 200, level).at(0), 139);
}

TEST(ValueMonitorTest, ANewLevelStopsBeingASpike) {
  const auto found =
      Breaches("on = 'spike'", 500, [](int64_t step) { return step < 100 ? 1.0 : 9.0; });
  EXPECT_EQ(found.front(), 100);
  EXPECT_LT(found.back(), 0);
}

}  // namespace
}  // namespace summaryd
