#include "summaryd/alerts/incident_book.h"

#include "runtime/wire/encode.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/story.h"
#include "summaryd/config/config_file.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using v1::Incident;

v1::Record InfFromStart(uint64_t sequence, int64_t step, const std::string& tag) {
  v1::Record record = NanFinding(sequence, step, tag);
  record.mutable_finding()->set_inf_from_start(true);
  return record;
}

v1::Record Recovery(uint64_t sequence, int64_t step, const std::string& tag) {
  v1::Record record = RecordAt(sequence, step);
  record.set_tag(tag);
  record.mutable_finding()->set_recovered(true);
  return record;
}

v1::Record CheckLost(uint64_t sequence, int64_t step, const std::string& what) {
  v1::Record record = RecordAt(sequence, step);
  record.mutable_finding()->mutable_unchecked()->set_what(what);
  return record;
}

v1::Record WatchedNan(uint64_t sequence, int64_t step, uint32_t watch) {
  v1::Record record = NanFinding(sequence, step);
  record.mutable_finding()->set_watch(watch);
  record.mutable_finding()->mutable_watched()->set_made(true);
  return record;
}

// With `of_updates`, it tells of a high share.
v1::Record SkipCount(uint64_t sequence, uint32_t watch, uint64_t count, uint32_t of_updates = 0) {
  v1::Record record = RecordAt(sequence, 100);
  v1::Finding& finding = *record.mutable_finding();
  finding.set_watch(watch);
  finding.mutable_skips()->set_for_damage(count);
  finding.mutable_skips()->set_of_updates(of_updates);
  return record;
}

class IncidentBookTest : public testing::Test {
 protected:
  v1::StreamHeader Connect(uint64_t stream_id, uint32_t rank = 0, uint64_t job_id = 1) {
    v1::StreamHeader header = HeaderOf(stream_id, job_id, rank);
    book_.jobs().Connect(header, 0);
    return header;
  }

  // Whether the record is news.
  bool Apply(const v1::StreamHeader& stream, const v1::Record& record) {
    return book_.Apply(stream, record, config_.rules).incident != nullptr;
  }

  // Such as "loss@5 CRITICAL FIRING", or "DIED@5 WARNING ENDED".
  std::vector<std::string> Summary() const {
    const auto word = [](const std::string& name) { return name.substr(name.find('_') + 1); };
    std::vector<std::string> lines;
    for (const Incident& incident : book_.index().incidents()) {
      lines.push_back(
          absl::StrFormat("%s@%d %s %s",
                          incident.has_first() ? incident.first().name()
                                               : word(Incident::Reason_Name(incident.reason())),
                          incident.step(), word(Incident::Severity_Name(incident.severity())),
                          word(Incident::State_Name(incident.state()))));
    }
    return lines;
  }

  std::vector<uint64_t> Skipped() const {
    std::vector<uint64_t> counts;
    for (const Incident& incident : book_.index().incidents()) counts.push_back(incident.skipped());
    return counts;
  }

  void Configure(const std::string& toml) {
    const LoadedConfig loaded = ParseConfig(toml, "test.toml");
    ASSERT_THAT(loaded.errors, ElementsAre());
    config_ = loaded.config;
  }

  Config config_;
  IncidentBook book_;
  v1::StreamHeader main_ = Connect(1);
};

TEST_F(IncidentBookTest, WhatFollowsIsListedAndIsNoNews) {
  EXPECT_TRUE(Apply(main_, NanFinding(1, 500)));
  // Logged later, though its steps count epochs.
  for (int i = 0; i < 60; ++i)
    EXPECT_FALSE(Apply(main_, NanFinding(2 + i, 3, "w" + std::to_string(i))));
  EXPECT_THAT(Summary(), ElementsAre("loss@500 CRITICAL FIRING"));
  EXPECT_EQ(book_.index().incidents()[0].followed_size(), 50);
  EXPECT_THAT(Story(book_.index().incidents()[0], {}), HasSubstr("52 more tensors"));
}

TEST_F(IncidentBookTest, AnEarlierStepOnAnotherRankRevisesTheFirst) {
  Apply(main_, NanFinding(1, 11));
  EXPECT_TRUE(Apply(Connect(2, 3), NanFinding(1, 10, "grad")));
  EXPECT_THAT(Summary(), ElementsAre("grad@10 CRITICAL FIRING"));
  EXPECT_EQ(book_.index().incidents()[0].followed(0).name(), "loss");
}

TEST_F(IncidentBookTest, AReplayIntoARestartedBookChangesNothing) {
  const std::vector<v1::Record> records = {NanFinding(1, 5), NanFinding(2, 6, "w"),
                                           ExitAt(7, v1::Exit::KIND_DIED)};
  for (const v1::Record& record : records) Apply(main_, record);
  IncidentBook restarted;
  for (const Incident& saved : book_.index().TakeChanges()) restarted.index().Add(saved);
  restarted.jobs().Connect(main_, 0);
  for (const v1::Record& record : records) {
    const IncidentBook::News news = restarted.Apply(main_, record, {});
    EXPECT_TRUE(news.replayed);
    EXPECT_EQ(news.incident != nullptr, record.sequence() == 1 || record.has_exit());
  }
  EXPECT_THAT(restarted.index().changed(), ElementsAre());
}

TEST_F(IncidentBookTest, TheIdComesFromThePositionAlone) {
  IncidentBook other;
  EXPECT_EQ(other.Apply(main_, NanFinding(4, 5), {}).incident->id(),
            book_.Apply(main_, NanFinding(4, 5), {}).incident->id());
}

TEST_F(IncidentBookTest, AHarmlessNanDoesNotHideALaterCause) {
  v1::Record harmless = NanFinding(1, 3, "precision");
  harmless.mutable_finding()->mutable_timing()->set_order(7);
  Apply(main_, harmless);
  v1::Record later = NanFinding(2, 4000);
  later.mutable_finding()->mutable_timing()->set_finite_after_order(7);
  EXPECT_TRUE(Apply(main_, later));
  later.set_sequence(1);
  EXPECT_FALSE(Apply(Connect(2, 1), later));
  EXPECT_THAT(Summary(), ElementsAre("precision@3 CRITICAL FIRING", "loss@4000 CRITICAL FIRING"));
}

TEST_F(IncidentBookTest, AnInfFromTheStartEscalatesWhenItTurnsNan) {
  Apply(main_, InfFromStart(1, 0, "best"));
  Apply(main_, InfFromStart(2, 0, "loss"));
  EXPECT_THAT(Summary(), ElementsAre("best@0 WARNING FIRING"));
  EXPECT_TRUE(Apply(main_, NanFinding(3, 9)));
  EXPECT_THAT(Summary(), ElementsAre("loss@0 CRITICAL FIRING"));
}

TEST_F(IncidentBookTest, AFailureIsNotPutDownToABestLoss) {
  Apply(main_, InfFromStart(1, 0, "best"));
  EXPECT_TRUE(Apply(main_, ExitAt(9, v1::Exit::KIND_FAILED)));
  EXPECT_THAT(Summary(), ElementsAre("best@0 WARNING ENDED", "FAILED@9 CRITICAL ENDED"));
}

TEST_F(IncidentBookTest, ResolvesWhenEveryTensorHasAndSoonAfterIsTheSameIncident) {
  Apply(main_, NanFinding(1, 5));
  Apply(main_, NanFinding(2, 5, "w"));
  EXPECT_FALSE(Apply(main_, Recovery(3, 50, "loss")));
  EXPECT_TRUE(Apply(main_, Recovery(4, 60, "w")));
  EXPECT_TRUE(Apply(main_, NanFinding(5, 70)));
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL FIRING"));
  EXPECT_THAT(Title(book_.index().incidents()[0]), HasSubstr("again at step 70"));
  EXPECT_TRUE(Apply(main_, Recovery(6, 100, "loss")));
  EXPECT_TRUE(Apply(main_, NanFinding(7, 1001)));  // A step takes a second.
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL RESOLVED", "loss@1001 CRITICAL FIRING"));
}

TEST_F(IncidentBookTest, EachKindMeetsItsOwnFirstRule) {
  Configure(R"(
    rule = [{name = "masks", tensors = "*mask*", kinds = "-inf", severity = "ignore"},
            {name = "rest", tensors = "*mask*", severity = "warning"},
            {name = "never", severity = "info"}])");
  v1::Record mask = NanFinding(1, 5, "attn/mask");
  mask.mutable_finding()->mutable_counts()->set_nan(0);
  mask.mutable_finding()->mutable_counts()->set_neg_inf(1);
  EXPECT_FALSE(Apply(main_, mask));
  mask.set_sequence(2);
  mask.mutable_finding()->mutable_counts()->set_nan(1);
  EXPECT_TRUE(Apply(main_, mask));
  EXPECT_THAT(Summary(), ElementsAre("attn/mask@5 WARNING FIRING"));
  EXPECT_EQ(book_.index().incidents()[0].rule(), "rest");
}

TEST_F(IncidentBookTest, InfoTakesNoBlameAndKeepsNothingFromResolving) {
  Configure(R"(rule = {tensors = "precision*", severity = "info"})");
  Apply(main_, NanFinding(1, 5, "precision"));
  Apply(main_, NanFinding(2, 5));
  Apply(main_, NanFinding(3, 6, "precision2"));
  Apply(main_, Recovery(4, 50, "loss"));
  EXPECT_THAT(Summary(), ElementsAre("precision@5 INFO FIRING", "loss@5 CRITICAL RESOLVED"));
}

TEST_F(IncidentBookTest, RegradedTensorsAreStillOneIncident) {
  Configure(R"(rule = {severity = "warning"})");
  Apply(main_, NanFinding(1, 5));
  EXPECT_FALSE(Apply(main_, NanFinding(2, 50, "w")));
  EXPECT_THAT(Summary(), ElementsAre("loss@5 WARNING FIRING"));
}

TEST_F(IncidentBookTest, WhatFollowsDoesNotUndoARulesRoute) {
  Configure(R"(receiver = {name = "a", type = "command", command = "true"}
               rule = {tensors = "loss", notify = "a"})");
  Apply(main_, NanFinding(1, 5));
  Apply(main_, NanFinding(2, 5, "w"));
  Apply(main_, ExitAt(5, v1::Exit::KIND_FAILED));
  EXPECT_THAT(book_.index().incidents()[0].notify(), ElementsAre("a"));
  EXPECT_TRUE(book_.index().incidents()[0].routed_only());
}

TEST_F(IncidentBookTest, AMetricsRouteDoesNotKeepALossOrAFailureFromTheDefaultReceivers) {
  Configure(R"(receiver = {name = "a", type = "command", command = "true"}
               rule = {tensors = "precision", notify = "a"})");
  const v1::StreamHeader other_job = Connect(2, 0, /*job_id=*/2);
  for (const v1::StreamHeader& stream : {main_, other_job})
    Apply(stream, NanFinding(1, 5, "precision"));
  Apply(main_, NanFinding(2, 5));
  Apply(other_job, ExitAt(5, v1::Exit::KIND_FAILED));
  ASSERT_EQ(book_.index().incidents().size(), 2);
  for (const Incident& incident : book_.index().incidents()) EXPECT_FALSE(incident.routed_only());
}

TEST_F(IncidentBookTest, ALostHostEndsItsIncidentsUntilItReturns) {
  Apply(main_, NanFinding(1, 5));
  book_.jobs().Disconnect(main_.stream_id());
  book_.jobs().Lose(main_, 9, 2000, {});
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL ENDED", "LOST@9 WARNING FIRING"));
  book_.jobs().Connect(main_, 2001);
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL FIRING", "LOST@9 WARNING RESOLVED"));
}

TEST_F(IncidentBookTest, AMetricThatIsRoutedToNobodyDoesNotMuteTheLoss) {
  Configure(R"(rule = {tensors = "precision", notify = []})");
  Apply(main_, NanFinding(1, 5, "precision"));
  EXPECT_TRUE(book_.index().incidents()[0].routed_only());
  Apply(main_, NanFinding(2, 5));
  EXPECT_FALSE(book_.index().incidents()[0].routed_only());
}

TEST_F(IncidentBookTest, AMatchedRuleWithNoRouteAddsTheDefaultReceivers) {
  Configure(R"(receiver = {name = "a", type = "command", command = "true"}
               rule = [{tensors = "val/*", notify = "a"}, {tensors = "loss", stop = true}])");
  Apply(main_, NanFinding(1, 0, "val/p"));
  EXPECT_TRUE(Apply(main_, NanFinding(2, 80)));
  EXPECT_FALSE(book_.index().incidents()[0].routed_only());
  EXPECT_EQ(book_.index().incidents()[0].alarms(), 1);
}

TEST_F(IncidentBookTest, AFailureLongAfterANanIsListedUnderItAndIsNews) {
  Configure(R"(rule = {stop = true})");
  Apply(main_, NanFinding(1, 0));
  EXPECT_TRUE(Apply(main_, ExitAt(5000, v1::Exit::KIND_FAILED)));
  EXPECT_THAT(Summary(), ElementsAre("loss@0 CRITICAL ENDED"));
  EXPECT_EQ(book_.index().incidents()[0].alarms(), 2);
}

TEST_F(IncidentBookTest, WithoutOrderNumbersTheClockTellsALaterCause) {
  Apply(main_, NanFinding(1, 0, "precision"));
  v1::Record later = NanFinding(2, 5000);
  later.mutable_finding()->mutable_timing()->set_finite_after_unix_seconds(5998);
  EXPECT_TRUE(Apply(main_, later));
  EXPECT_EQ(book_.index().incidents().size(), 2);
}

TEST_F(IncidentBookTest, AnIgnoredKindNeitherCountsNorKeepsAnIncidentOpen) {
  Configure(R"(rule = [{kinds = "-inf", severity = "ignore"}, {in_a_row = 2}])");
  TagHealth mask;
  for (int step = 0; step < 500; ++step) {
    const bool nan = step == 200 || step == 412 || step == 413;
    const Reading reading = {.counts = {.nan = nan ? 1U : 0U, .neg_inf = 1, .size = 9}};
    if (const auto finding = Track(mask, reading, step, step)) {
      v1::Record record;
      record.ParseFromString(EncodeFinding(
          {.tag = "mask", .step = step, .wall_time_unix_seconds = 1.0 * step}, *finding));
      record.set_sequence(step + 1);
      Apply(main_, record);
    }
  }
  EXPECT_THAT(Summary(), ElementsAre("mask@412 CRITICAL RESOLVED"));
}

TEST_F(IncidentBookTest, ABreachThatIsReplayedChangesNothing) {
  const Breach breach = {.reason = Incident::REASON_BOUND,
                         .recovered = false,
                         .verdict = VerdictOf(nullptr, Incident::SEVERITY_WARNING),
                         .tensor = {}};
  const std::string id = book_.Apply(main_, breach, 7, 1000).incident->id();
  IncidentBook restarted;
  for (const Incident& saved : book_.index().TakeChanges()) restarted.index().Add(saved);
  const IncidentBook::News news = restarted.Apply(main_, breach, 7, 1000);
  EXPECT_TRUE(news.replayed);
  EXPECT_EQ(news.incident->id(), id);
  EXPECT_THAT(restarted.index().changed(), ElementsAre());
}

TEST_F(IncidentBookTest, EndsWithTheLastStreamOfItsJob) {
  const v1::StreamHeader child = Connect(2);
  Connect(3, 0, /*job_id=*/2);
  Apply(child, NanFinding(1, 5));
  Apply(child, ExitAt(5));
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL FIRING"));
  Apply(main_, ExitAt(9));
  EXPECT_THAT(Summary(), ElementsAre("loss@5 CRITICAL ENDED"));
}

TEST_F(IncidentBookTest, DeathsAFailureAndALateNanAcrossRanksAreOneIncident) {
  const v1::StreamHeader second = Connect(2, 1);
  const v1::StreamHeader third = Connect(3, 2);
  EXPECT_TRUE(Apply(second, ExitAt(9, v1::Exit::KIND_DIED)));
  EXPECT_THAT(Summary(), ElementsAre("DIED@9 WARNING FIRING"));
  EXPECT_TRUE(Apply(third, ExitAt(9, v1::Exit::KIND_FAILED)));
  EXPECT_THAT(Summary(), ElementsAre("FAILED@9 CRITICAL FIRING"));
  EXPECT_TRUE(Apply(main_, NanFinding(1, 8)));
  EXPECT_THAT(Summary(), ElementsAre("loss@8 CRITICAL FIRING"));
}

v1::Record PreemptionAt(int64_t step) {
  v1::Record record = ExitAt(step);
  record.mutable_exit()->set_notice_signal(15);
  return record;
}

v1::Record ExceptionAt(int64_t step, const std::string& message) {
  v1::Record record = ExitAt(step, v1::Exit::KIND_FAILED);
  record.mutable_exit()->set_message(message);
  return record;
}

TEST_F(IncidentBookTest, APreemptionAfterADeathIsWithdrawnIfItArrivedFirst) {
  const v1::StreamHeader second = Connect(2, 1);
  Apply(main_, PreemptionAt(10));
  EXPECT_TRUE(Apply(second, ExitAt(9, v1::Exit::KIND_DIED)));
  EXPECT_THAT(Summary(), ElementsAre("PREEMPTED@10 UNSPECIFIED ENDED", "DIED@9 WARNING ENDED"));
}

TEST_F(IncidentBookTest, APreemptionAfterAFailureOpensNothing) {
  const v1::StreamHeader second = Connect(2, 1);
  Apply(second, ExceptionAt(9, "bad batch"));
  EXPECT_FALSE(Apply(main_, PreemptionAt(10)));
  EXPECT_THAT(Summary(), ElementsAre("FAILED@9 CRITICAL ENDED"));
}

TEST_F(IncidentBookTest, ABrokenCollectiveIsWithdrawnIfItArrivedBeforeThePreemption) {
  const v1::StreamHeader second = Connect(2, 1);
  Apply(second, ExceptionAt(600, "NCCL timeout"));
  Apply(main_, PreemptionAt(10));
  EXPECT_THAT(Summary(), ElementsAre("FAILED@600 UNSPECIFIED ENDED", "PREEMPTED@10 INFO ENDED"));
}

TEST_F(IncidentBookTest, ARankThatTrainsOnPastAPeersPreemptionStillFails) {
  const v1::StreamHeader second = Connect(2, 1);
  Apply(main_, PreemptionAt(10));
  EXPECT_TRUE(Apply(second, ExceptionAt(500, "bad batch")));
  EXPECT_THAT(Summary(), ElementsAre("PREEMPTED@10 INFO ENDED", "FAILED@500 CRITICAL ENDED"));
}

TEST_F(IncidentBookTest, AHostThatFallsSilentAfterANoticeWasPreempted) {
  main_.set_notice_signal(15);
  book_.jobs().Disconnect(main_.stream_id());
  book_.jobs().Lose(main_, 7, 1000, config_.rules);
  EXPECT_THAT(Summary(), ElementsAre("PREEMPTED@7 INFO ENDED"));
}

TEST_F(IncidentBookTest, ARequeuedJobThatConnectsBeforeTheOldHostIsMissedPreventsLost) {
  v1::StreamHeader requeued = HeaderOf(2, 2);
  requeued.set_scheduler_restarts(1);
  book_.jobs().Connect(requeued, 0);
  book_.jobs().Disconnect(main_.stream_id());
  book_.jobs().Lose(main_, 7, 1000, config_.rules);
  EXPECT_THAT(Summary(), ElementsAre());
}

TEST_F(IncidentBookTest, ARelaunchWithTheSameJobIdDoesNotJoinAStaleIncident) {
  Apply(main_, NanFinding(1, 5));
  book_.jobs().Disconnect(main_.stream_id());
  v1::StreamHeader relaunch = HeaderOf(2);
  relaunch.set_started_unix_seconds(2000);
  book_.jobs().Connect(relaunch, 0);
  EXPECT_TRUE(Apply(relaunch, NanFinding(1, 1005)));
  EXPECT_EQ(book_.index().incidents().size(), 2);
}

TEST_F(IncidentBookTest, ALostCheckIsOneIncidentApartFromANanAndAFailure) {
  Configure("rule = {stop = true, tensors = 'watch'}");
  EXPECT_TRUE(Apply(main_, CheckLost(1, 5, "outputs")));
  EXPECT_EQ(book_.ledger().StopFor(main_), nullptr);
  EXPECT_TRUE(Apply(main_, NanFinding(2, 5)));
  EXPECT_FALSE(Apply(main_, CheckLost(3, 6, "outputs")));
  EXPECT_FALSE(Apply(Connect(2, 1), CheckLost(1, 7, "outputs")));
  EXPECT_TRUE(Apply(main_, CheckLost(4, 6, "weights")));
  EXPECT_TRUE(Apply(Connect(3, 0, /*job_id=*/2), CheckLost(1, 8, "outputs")));
  EXPECT_TRUE(Apply(Connect(3, 0, /*job_id=*/2), ExitAt(9, v1::Exit::KIND_FAILED)));
  EXPECT_THAT(Summary(), ElementsAre("UNCHECKED@5 WARNING FIRING", "loss@5 CRITICAL FIRING",
                                     "UNCHECKED@6 WARNING FIRING", "UNCHECKED@8 WARNING ENDED",
                                     "FAILED@9 CRITICAL ENDED"));
  EXPECT_THAT(book_.index().incidents()[0].ranks(), ElementsAre(0, 1));
}

TEST_F(IncidentBookTest, EachWatchHasItsOwnCountOnEveryRankAndAfterARestart) {
  for (const v1::StreamHeader& rank : {main_, Connect(2, 1)}) {
    Apply(rank, WatchedNan(1, 7, 1));
    Apply(rank, SkipCount(2, 1, 1));
    Apply(rank, WatchedNan(3, 7, 2));
    Apply(rank, SkipCount(4, 2, 10));
    Apply(rank, SkipCount(5, 1, 2));
  }
  EXPECT_THAT(Skipped(), ElementsAre(3, 10));
  IncidentBook restarted;
  for (const Incident& saved : book_.index().TakeChanges()) restarted.index().Add(saved);
  restarted.Apply(main_, SkipCount(6, 1, 1), {});
  EXPECT_EQ(restarted.index().incidents()[0].skipped(), 4);
  EXPECT_EQ(restarted.index().incidents()[1].skipped(), 10);
}

TEST_F(IncidentBookTest, TheCountOfARuntimeThatNumbersNoWatchesStillArrives) {
  Apply(main_, WatchedNan(1, 7, 0));
  Apply(main_, SkipCount(2, 0, 3));
  EXPECT_THAT(Skipped(), ElementsAre(3));
}

TEST_F(IncidentBookTest, WatchesThatSkipNothingShareAnIncidentOnlyIfTheyGoBadTogether) {
  EXPECT_TRUE(Apply(main_, WatchedNan(1, 7, 1)));
  EXPECT_FALSE(Apply(main_, WatchedNan(2, 8, 2)));
  EXPECT_TRUE(Apply(main_, WatchedNan(3, 40, 3)));
  EXPECT_THAT(Summary(), ElementsAre("loss@7 CRITICAL FIRING", "loss@40 CRITICAL FIRING"));
}

TEST_F(IncidentBookTest, AHighShareOfSkipsIsOneWarningForAllRanksAndHidesNoStall) {
  EXPECT_TRUE(Apply(main_, SkipCount(1, 1, 25, 100)));
  EXPECT_FALSE(Apply(Connect(2, 1), SkipCount(1, 1, 25, 100)));
  Apply(main_, SkipCount(2, 1, 30));
  v1::Record stall = WatchedNan(3, 101, 1);
  stall.mutable_finding()->set_harm(v1::Finding::HARM_STALLED);
  stall.mutable_finding()->set_without_scaler(true);
  stall.mutable_finding()->mutable_skips()->set_for_damage(30);
  EXPECT_TRUE(Apply(main_, stall));
  v1::Record fall = SkipCount(4, 1, 25, 100);
  fall.mutable_finding()->set_recovered(true);
  EXPECT_TRUE(Apply(main_, fall));
  EXPECT_THAT(Summary(), ElementsAre("STALLED@100 WARNING RESOLVED", "loss@101 CRITICAL FIRING"));
  EXPECT_THAT(Skipped(), ElementsAre(55, 30));
  EXPECT_TRUE(Apply(main_, SkipCount(5, 1, 25, 100)));
  EXPECT_EQ(book_.index().incidents()[0].relapses(), 1);
}

TEST_F(IncidentBookTest, IncidentsThatRelapseInTurnAreListedOnce) {
  Configure("rule = {tensors = 'metric', severity = 'warning'}");
  uint64_t sequence = 0;
  for (int round = 0; round < 5; ++round) {
    for (const char* tag : {"metric", "loss"}) {
      Apply(main_, NanFinding(++sequence, 5, tag));
      Apply(main_, Recovery(++sequence, 6, tag));
    }
  }
  EXPECT_EQ(book_.index().incidents()[1].relapses(), 4);
  EXPECT_EQ(book_.index().All(IncidentIndex::List::OfJob(1)).size(), 2);
}

TEST_F(IncidentBookTest, NamesFromUsersAreNoMarkup) {
  Apply(main_, NanFinding(1, 5, "`<b>\n\"x"));
  EXPECT_THAT(AlertMarkdown(book_.index().incidents()[0]), HasSubstr("`'<b>\\x0a\"x` is NaN"));
  EXPECT_THAT(Dump(ToJson(book_.index().incidents()[0])), HasSubstr(R"("name":"`<b>\n\"x")"));
}

}  // namespace
}  // namespace summaryd
