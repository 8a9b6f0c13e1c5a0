// What a receiver hears of trouble that comes back, in the next fold or now and then. The test
// moves the clock.
#include <algorithm>
#include <deque>
#include <random>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/config/config_file.h"
#include "summaryd/daemon/value_judge.h"
#include "summaryd/notify/pending.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using v1::Incident;

constexpr int kMinutesInAWeek = 7 * 24 * 60;

// Ranks whose values are judged as a client's of Write are, and a receiver with the defaults.
class RecurringJob {
 public:
  explicit RecurringJob(const std::string& rules = "", uint32_t ranks = 1)
      : config_(ParseConfig(rules, "").config) {
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      ranks_.emplace_back(HeaderOf(rank + 1, /*job_id=*/1, rank), config_.rules);
      book_.jobs().Connect(ranks_.back().header, now_);
    }
  }

  // Logs a value, and then lets that much time pass.
  void Log(const std::string& tag, double value, int64_t step, double seconds = 1e-3,
           uint32_t rank = 0) {
    Rank& from = ranks_[rank];
    const Point point = {.tag = tag, .step = step, .wall_time_unix_seconds = now_};
    if (std::optional<v1::Record> finding = from.judge.Observe(point, Reading::Of(value))) {
      finding->set_sequence(++from.sequence);
      book_.Apply(from.header, *finding, config_.rules);
    }
    v1::Record record = ScalarAt(step);
    record.set_tag(tag);
    record.set_scalar(value);
    record.set_wall_time_unix_seconds(now_);
    from.monitor.Observe(record, [&](const Breach& breach) {
      book_.Apply(from.header, breach, ++from.sequence, now_);
    });
    Notify();
    now_ += seconds;
  }

  // The loss is `bad` at three steps from `bad_from` on.
  void Diverge(int64_t first, int64_t bad_from, double bad = NAN, uint32_t rank = 0) {
    for (int64_t step = first; step < bad_from + 3; ++step)
      Log("loss", step < bad_from ? 1 : bad, step, 1e-3, rank);
  }

  // Logs the loss each minute, and `bad` in each `period`. Returns the next step.
  int64_t Flap(int period, int minutes, double bad = NAN) {
    for (int step = 0; step < minutes; ++step)
      Log("loss", step >= 30 && (step - 30) % period == 0 ? bad : 1, step, 60);
    return minutes;
  }

  std::vector<int64_t> OpenedAt() const {
    std::vector<int64_t> steps;
    for (const Message& message : heard_) {
      if (message.event == Message::Event::kOpened) steps.push_back(message.incident.step());
    }
    return steps;
  }
  std::vector<int64_t> IncidentSteps() const {
    std::vector<int64_t> steps;
    for (const Incident& incident : book_.index().incidents()) steps.push_back(incident.step());
    return steps;
  }
  const std::vector<Message>& heard() const { return heard_; }
  bool IsStopped() { return book_.ledger().StopFor(ranks_[0].header) != nullptr; }

 private:
  struct Rank {
    Rank(v1::StreamHeader stream, Rules rules)
        : header(std::move(stream)),
          monitor(rules, "run", [](Reason, const std::string&) { return false; }) {}

    v1::StreamHeader header;
    ValueJudge judge;
    ValueMonitor monitor;
    uint64_t sequence = 0;
  };

  void Notify() {
    for (Incident* incident : book_.index().Find([](const Incident&) { return true; })) {
      while (const auto pending = PendingFor(receiver_, *incident, /*live=*/true, now_)) {
        if (pending->due_unix_seconds > now_) break;
        heard_.push_back(MakeMessage(*pending, *incident, ""));
        NoteTold(MutableDeliveryOf(*incident, ""), heard_.back(), now_);
      }
    }
  }

  Config config_;
  Receiver receiver_;
  std::deque<Rank> ranks_;
  IncidentBook book_;
  std::vector<Message> heard_;
  double now_ = 1e9;
};

constexpr const char* kBoundRule = "rule = {on = 'bound', max = 10}";

TEST(RecurrenceTest, EachFoldThatDivergesIsTold) {
  for (const std::vector<int64_t>& folds : std::vector<std::vector<int64_t>>{
           {20, 500}, {500, 20}, {20, 1, 1}, {0, 7}, std::vector<int64_t>(10, 20)}) {
    RecurringJob nonfinite;
    RecurringJob bound(kBoundRule);
    for (const int64_t bad_from : folds) {
      nonfinite.Diverge(0, bad_from);
      bound.Diverge(0, bad_from, 99);
    }
    EXPECT_EQ(nonfinite.OpenedAt(), folds);
    EXPECT_EQ(bound.OpenedAt(), folds);
  }
}

TEST(RecurrenceTest, ARuleThatCountsAStreakSeesTheNextFoldToo) {
  for (const std::string rule : {"in_a_row = 3", "in_a_row = 3, on = 'bound', max = 10"}) {
    RecurringJob job("rule = {" + rule + "}");
    for (const int64_t bad_from : {20, 50}) job.Diverge(0, bad_from, rule.size() > 20 ? 99 : NAN);
    EXPECT_EQ(job.IncidentSteps().size(), 2) << rule;
  }
}

TEST(RecurrenceTest, ADivergenceAfterARollbackIsTold) {
  for (const int64_t checkpoint : {400, 491, 495, 499}) {
    RecurringJob job;
    job.Diverge(0, 500);
    job.Diverge(checkpoint, 501);
    EXPECT_THAT(job.OpenedAt(), ElementsAre(500, 501)) << checkpoint;
  }
}

TEST(RecurrenceTest, ATagOfTheLastFoldThatStaysBadHidesNoNewFold) {
  RecurringJob job;
  job.Diverge(0, 20);
  job.Log("score", NAN, 0);
  job.Diverge(0, 1);
  EXPECT_THAT(job.OpenedAt(), ElementsAre(20, 1));
}

TEST(RecurrenceTest, RanksShareOneIncidentForEachFoldHoweverFarApartTheyAre) {
  for (const std::vector<int64_t>& folds :
       std::vector<std::vector<int64_t>>{{20, 500}, {20, 20, 20}, {20, 1}}) {
    RecurringJob together("", 3);
    for (const int64_t bad_from : folds) {
      for (uint32_t rank = 0; rank < 3; ++rank) together.Diverge(0, bad_from, NAN, rank);
    }
    EXPECT_EQ(together.OpenedAt(), folds);
    RecurringJob apart("", 3);
    for (uint32_t rank = 0; rank < 3; ++rank) {
      for (const int64_t bad_from : folds) apart.Diverge(0, bad_from, NAN, rank);
    }
    EXPECT_EQ(apart.IncidentSteps(), folds);
  }
}

TEST(RecurrenceTest, EpochsThatRestartTheirStepsMakeFewMessages) {
  const auto messages = [](const std::function<double(int epoch, int step)>& value) {
    RecurringJob job;
    for (int epoch = 0; epoch < 1000; ++epoch) {
      for (int step = 0; step < 20; ++step) job.Log("loss", value(epoch, step), step);
    }
    return job.heard().size();
  };
  // Its second epoch looks just like a fold that is bad from its start.
  EXPECT_EQ(messages([](int epoch, int step) { return epoch > 0 || step > 5 ? NAN : 1; }), 2);
  EXPECT_EQ(messages([](int, int step) { return step == 0 ? NAN : 1; }), 1);
  EXPECT_EQ(messages([](int, int step) { return step == 7 ? NAN : 1; }), 5);
  EXPECT_EQ(messages([](int, int step) { return step == 19 ? NAN : 1; }), 9);
  EXPECT_LE(messages([](int epoch, int step) { return step == epoch * 7 % 20 ? NAN : 1; }), 9);
}

TEST(RecurrenceTest, ABestLossIsExcusedInEachFold) {
  RecurringJob job;
  for (int fold = 0; fold < 10; ++fold) {
    for (int step = 0; step < 20; ++step) job.Log("best_loss", step == 0 ? INFINITY : 1, step);
  }
  for (const Message& message : job.heard())
    EXPECT_EQ(message.incident.severity(), Incident::SEVERITY_WARNING);
}

TEST(RecurrenceTest, ThreadsThatLogOutOfOrderStartNothingAgain) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  RecurringJob job;
  std::array<int64_t, 6> steps = {0, 1, 2, 3, 4, 5};
  for (int round = 0; round < 1000; ++round) {
    std::ranges::shuffle(steps, random);
    for (int64_t& step : steps) {
      job.Log("loss", step % 50 == 49 ? NAN : 1, step);
      step += std::ssize(steps);
    }
  }
  EXPECT_EQ(job.heard().size(), 1);
}

TEST(RecurrenceTest, AWeekOfFlappingMakesFewMessagesAtAnyPeriod) {
  for (const int period : {5, 20, 90, 300, 1440}) {
    for (const std::string rule : {"", kBoundRule, "rule = {on = 'spike'}"}) {
      RecurringJob job(rule);
      job.Flap(period, kMinutesInAWeek, rule.empty() ? NAN : 99);
      EXPECT_FALSE(job.heard().empty()) << period << rule;
      EXPECT_LE(job.heard().size(), 11) << period << rule;
    }
  }
}

TEST(RecurrenceTest, FourWeeksOfIrregularFlappingMakeFewMessagesToo) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  RecurringJob job;
  int64_t bad_until = 0;
  for (int step = 0; step < 4 * kMinutesInAWeek; ++step) {
    if (random() % 90 == 0) bad_until = step + 1 + static_cast<int64_t>(random() % 3);
    job.Log("loss", step < bad_until ? NAN : 1, step, 60);
  }
  EXPECT_LE(job.heard().size(), 25);
}

TEST(RecurrenceTest, AFlappingTagThatStaysBadIsToldAndRemindedOf) {
  for (const double bad : std::array<double, 2>{NAN, 99}) {
    RecurringJob job(kBoundRule);
    const int64_t first = job.Flap(90, 2000, bad);
    const size_t before = job.heard().size();
    for (int step = 0; step < 4; ++step) job.Log("loss", bad, first + step);
    ASSERT_EQ(job.heard().size(), before + 1);
    EXPECT_EQ(job.heard().back().event, Message::Event::kOpened);
    EXPECT_GE(job.heard().back().incident.step(), first);
    for (int step = 4; step < 25 * 60; ++step) job.Log("loss", bad, first + step, 60);
    EXPECT_EQ(job.heard().size(), before + 1 + 6);
  }
}

TEST(RecurrenceTest, AFlappingLossHidesNoOtherTagAndNoStop) {
  RecurringJob job("rule = [{kinds = '+inf', stop = true}]");
  for (int step = 0; step < 3; ++step) job.Log("old", 1, step);
  const int64_t step = job.Flap(90, 2000);
  job.Log("new", NAN, step);
  EXPECT_THAT(job.heard().back().incident.names(), testing::Contains("new"));
  job.Log("old", NAN, step, 61);
  job.Log("loss", 1, step);
  EXPECT_THAT(job.heard().back().incident.names(), testing::Contains("old"));
  EXPECT_FALSE(job.IsStopped());
  job.Log("loss", INFINITY, step + 1);
  EXPECT_TRUE(job.IsStopped());
}

TEST(RecurrenceTest, AStopThatWaitsForAStreakWorksAfterFlapping) {
  RecurringJob job("rule = {in_a_row = 5, stop = true}");
  const int64_t first = job.Flap(90, 2000);
  for (int step = 0; step < 5; ++step) job.Log("loss", NAN, first + step);
  EXPECT_TRUE(job.IsStopped());
  EXPECT_THAT(job.OpenedAt(), ElementsAre(first));
}

TEST(RecurrenceTest, AFlappingTagResolvesOnceItStops) {
  RecurringJob job;
  const int64_t first = job.Flap(90, 2000);
  for (int step = 0; step < 4 * 90; ++step) job.Log("loss", 1, first + step, 60);
  EXPECT_EQ(job.heard().back().event, Message::Event::kResolved);
}

}  // namespace
}  // namespace summaryd
