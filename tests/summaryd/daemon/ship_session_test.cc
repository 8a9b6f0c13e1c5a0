// The daemon without its network, on a fake disk.
#include "summaryd/daemon/ship_session.h"

#include <future>

#include "summaryd/alerts/incident_json.h"
#include "summaryd/config/config_file.h"
#include "summaryd/daemon/write_session.h"
#include "tests/support/fake_call.h"
#include "tests/support/fake_disk.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using v1::Incident;

v1::ShipRequest Request(const std::vector<v1::Record>& records, v1::Lane lane = v1::LANE_DATA) {
  v1::ShipRequest request;
  *request.mutable_header() = HeaderOf(7);
  request.mutable_records()->Add(records.begin(), records.end());
  request.set_lane(lane);
  return request;
}

std::string Urgent(const std::vector<v1::Record>& records) {
  return Request(records, v1::LANE_URGENT).SerializeAsString();
}

std::string Scalars(int64_t begin, int64_t end, bool sync = false) {
  v1::ShipRequest request = Request({});
  for (int64_t step = begin; step < end; ++step) *request.add_records() = ScalarAt(step);
  request.set_sync(sync);
  return request.SerializeAsString();
}

class SessionTest : public testing::Test {
 protected:
  SessionTest() {
    options_.logdir = "/logs";
    options_.disk = &disk_;
    AddDefaultWebhook("http://unused", options_.config);
    options_.receiver_patience = std::chrono::hours(1);
    options_.sync_interval = std::chrono::hours(1);
    options_.config.group_wait = options_.retries.first_retry = Duration();
    options_.retries.send = [this](const auto& /*receiver*/, auto messages, const auto& /*stop*/) {
      const MutexLock lock(mutex_);
      posts_.push_back(Dump(ToJson(messages[0].incident)));
      return Outcome{.status = std::exchange(next_answer_, {}), .pause = {}, .answer = ""};
    };
  }

  std::vector<std::string> Posts() {
    const MutexLock lock(mutex_);
    return posts_;
  }

  std::vector<Incident> Journalled() {
    JournalReader reader;
    reader.ReadFolder(disk_, {.root = "/logs/run", .relative = ""});
    return reader.Incidents();
  }

  bool HasOneIncident(Incident::Reason reason, Incident::State state) {
    const std::vector<Incident> incidents = Journalled();
    return incidents.size() == 1 && incidents[0].reason() == reason &&
           incidents[0].state() == state;
  }

  FakeDisk disk_;
  DaemonOptions options_;
  Mutex mutex_;
  std::vector<std::string> posts_;
  absl::Status next_answer_;
};

TEST_F(SessionTest, APowerCutLosesNothingThatWasAckedAsSynced) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  options_.sync_interval = std::chrono::microseconds(300);
  int64_t synced = 0;
  bool finding_synced = false;
  for (int cut = 0; cut < 100; ++cut) {
    {
      RunRegistry runs(options_);
      FakeCall call(runs);
      if (!finding_synced) call.Send(Urgent({NanFinding(1, 0)}));
      std::jthread storm;
      const auto batches = 1 + (random() % 6);
      for (int64_t i = 0, next = synced; std::cmp_less(i, batches); ++i, next += 7) {
        if (std::cmp_equal(i + 1, batches)) storm = std::jthread([this] { disk_.CutPower(); });
        call.Send(Scalars(next, next + 7, random() % 3 == 0));
      }
      storm.join();
      call.Hangup();
      synced = std::max(synced, static_cast<int64_t>(call.state().responses.synced().data()));
      finding_synced |= call.state().responses.synced().urgent() == 1;
    }
    disk_.Reboot(&random);
    const std::vector<int64_t> steps = StepsIn(disk_, "/logs/run");
    ASSERT_GE(std::ssize(steps), synced);
    ASSERT_EQ(steps, FirstSteps(std::ssize(steps)));
    ASSERT_EQ(Journalled().size(), 1);
  }
  EXPECT_GT(synced, 100);
  EXPECT_EQ(StepsIn(disk_, "/logs/run", "summaryd/alerts/" + Journalled()[0].id()).size(), 1);
}

TEST_F(SessionTest, WrittenIsAckedAtOnceAndSyncedOnlyAfterASync) {
  RunRegistry runs(options_);
  FakeCall call(runs);
  const v1::ShipResponse response = call.Send(Scalars(0, 5)).responses;
  EXPECT_EQ(response.written().data(), 5);
  EXPECT_EQ(response.synced().data(), 0);
  EXPECT_EQ(call.Send(Scalars(0, 0, /*sync=*/true)).responses.synced().data(), 5);
}

TEST_F(SessionTest, AnOldCallAndANewOneOfOneStreamDoubleNothing) {
  RunRegistry runs(options_);
  FakeCall old_call(runs);
  FakeCall new_call(runs);
  old_call.Send(Scalars(0, 5));
  new_call.Send(Scalars(0, 12));
  old_call.Send(Scalars(5, 15));
  EXPECT_EQ(StepsIn(disk_, "/logs/run"), FirstSteps(15));
}

TEST_F(SessionTest, ABadRecordLeavesAGapAndIsCountedOnce) {
  v1::Record bad = ScalarAt(1);
  bad.set_wall_time_unix_seconds(NAN);
  RunRegistry runs(options_);
  for (int round = 0; round < 2; ++round) {
    const auto state =
        FakeCall(runs).Send(Request({ScalarAt(0), bad, ScalarAt(2)}).SerializeAsString());
    EXPECT_EQ(state.responses.written().data(), 3);
    EXPECT_EQ(state.responses.notices_size(), 1 - round);
  }
  EXPECT_THAT(StepsIn(disk_, "/logs/run"), ElementsAre(0, 2));
  EXPECT_THAT(EventsIn(disk_, "/logs/run")[4].fact().gap().detail(), HasSubstr("wall time is nan"));
  EXPECT_EQ(runs.context().board.Snapshot().runs(0).refused(), 1);
}

TEST_F(SessionTest, AFindingStaysInTheSpoolUntilItsAlertWasTried) {
  std::promise<void> answer;
  options_.retries.send = [answered = answer.get_future().share()](const auto&...) {
    answered.wait();
    return Outcome{.status = absl::FailedPreconditionError("HTTP 404"), .pause = {}, .answer = ""};
  };
  RunRegistry runs(options_);
  FakeCall call(runs);
  call.Send(Urgent({NanFinding(1, 0), ExitAt(0)}));
  v1::ShipRequest last = Request({ScalarAt(0)});
  last.set_last(true);
  call.SendWithoutWaiting(last.SerializeAsString());
  EXPECT_TRUE(Eventually([&] { return call.state().responses.synced().data() == 1; }));
  EXPECT_EQ(call.state().responses.synced().urgent(), 0);
  answer.set_value();
  ASSERT_TRUE(Eventually([&] { return call.state().responses.done(); }));
  EXPECT_THAT(call.state().responses.notices(1).text(),
              HasSubstr("did not reach the webhook: HTTP 404"));
}

TEST_F(SessionTest, AFullDiskStopsNoAlertAndTheJournalCatchesUp) {
  disk_.SetFreeBytes(0);
  RunRegistry runs(options_);
  const auto state = FakeCall(runs).Send(Urgent({NanFinding(1, 5)}));
  EXPECT_THAT(state.end.value_or(absl::OkStatus()), FailsWith("No space"));
  EXPECT_THAT(state.responses.notices(0).text(), HasSubstr("ALERT"));
  EXPECT_TRUE(Eventually([&] { return Posts().size() == 1; }));
  disk_.SetFreeBytes(std::nullopt);
  EXPECT_TRUE(Eventually(
      [&] { return HasOneIncident(Incident::REASON_NONFINITE, Incident::STATE_FIRING); }));
}

TEST_F(SessionTest, AWebhookIsRetriedAndThenNotToldAgainAfterARestart) {
  next_answer_ = absl::UnavailableError("down");
  for (int life = 0; life < 2; ++life) {
    RunRegistry runs(options_);
    FakeCall(runs).Send(Urgent({NanFinding(1, 5)}));
    ASSERT_TRUE(Eventually([&] { return Posts().size() >= 2; }));
    ASSERT_TRUE(runs.Drain(std::chrono::seconds(60)));
  }
  EXPECT_EQ(Posts().size(), 2);
}

TEST_F(SessionTest, AHostThatFallsSilentIsLostUntilItReturns) {
  options_.lost_after = {};
  RunRegistry runs(options_);
  FakeCall(runs).Send(Scalars(0, 42));
  ASSERT_TRUE(Eventually([&] { return Posts().size() == 1; }));
  EXPECT_TRUE(
      Eventually([&] { return HasOneIncident(Incident::REASON_LOST, Incident::STATE_FIRING); }));
  FakeCall(runs).Send(Urgent({ExitAt(41)}));
  ASSERT_TRUE(runs.Drain(std::chrono::seconds(60)));
  EXPECT_TRUE(HasOneIncident(Incident::REASON_LOST, Incident::STATE_RESOLVED));
  EXPECT_THAT(Posts(), ElementsAre(HasSubstr(R"("severity":"warning","state":"firing","step":41)"),
                                   HasSubstr("resolved")));
}

TEST_F(SessionTest, ARuleRegradesALostHost) {
  options_.lost_after = {};
  options_.config.rules =
      ParseConfig(R"(rule = {on = "lost", severity = "critical"})", "").config.rules;
  RunRegistry runs(options_);
  FakeCall(runs).Send(Scalars(0, 42));
  ASSERT_TRUE(Eventually([&] { return !Posts().empty(); }));
  EXPECT_THAT(Posts()[0], HasSubstr(R"("rule":"rule-1","reason":"lost","severity":"critical")"));
}

TEST_F(SessionTest, ConfigsComeAndGoWhileMessagesAreOnTheirWay) {
  RunRegistry runs(options_);
  FakeCall call(runs);
  std::jthread reloads([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested() && i < 200; ++i) {
      runs.Reconfigure(i % 2 == 0 ? Config() : options_.config);
    }
  });
  for (int i = 0; i < 20; ++i) {
    v1::Record finding = NanFinding(i + 1, 1000 * i, "tag" + std::to_string(i));
    // Each tag was finite after the one before it went bad, and so opens its own incident.
    finding.mutable_finding()->mutable_timing()->set_order(i + 1);
    finding.mutable_finding()->mutable_timing()->set_finite_after_order(i);
    call.Send(Urgent({finding}));
  }
  reloads = {};
  runs.Reconfigure(options_.config);
  EXPECT_TRUE(Eventually([&] {
    return std::ranges::count_if(Journalled(), [](const Incident& incident) {
             return DeliveryOf(incident, kDefaultWebhook).told_unix_seconds() > 0;
           }) == 20;
  }));
}

// Opening the folder of the run "hung" blocks until the test ends.
class HangingDisk final : public Disk {
 public:
  HangingDisk(Disk& disk, std::shared_future<void> released)
      : disk_(&disk), released_(std::move(released)) {}

  absl::StatusOr<std::unique_ptr<Directory>> Open(const Location& location,
                                                  IfMissing if_missing) override {
    if (location.relative == "hung") released_.wait();
    return disk_->Open(location, if_missing);
  }

 private:
  Disk* disk_;
  std::shared_future<void> released_;
};

TEST_F(SessionTest, AFolderThatHangsHoldsUpNoOtherRun) {
  std::promise<void> release;
  HangingDisk disk(disk_, release.get_future().share());
  options_.disk = &disk;
  RunRegistry runs(options_);
  const auto look_up = [&](const std::string& name, std::atomic<int>& found) {
    runs.PostLookUp(name, [&runs, &found, name] {
      v1::StreamHeader header = HeaderOf(1);
      header.set_run(name);
      header.set_log_dir("/home/me/" + name);
      found += runs.Find(header).ok() ? 1 : 0;
    });
  };
  std::atomic<int> hung = 0;
  std::atomic<int> healthy = 0;
  for (int i = 0; i < 3 * options_.threads; ++i) look_up("hung", hung);
  look_up("healthy", healthy);
  EXPECT_TRUE(Eventually([&] { return healthy == 1; }));
  release.set_value();
  EXPECT_TRUE(Eventually([&] { return hung == 3 * options_.threads; }));
}

TEST_F(SessionTest, AnOldCallThatOutlivesTheExitIsNoLostHost) {
  options_.lost_after = {};
  RunRegistry runs(options_);
  FakeCall old_call(runs);
  old_call.Send(Scalars(0, 1));
  FakeCall(runs).Send(Urgent({ExitAt(0)}));
  old_call.Hangup();
  // Another stream's loss shows that the first one's timer, if it had one, has run.
  v1::ShipRequest other = Request({ScalarAt(77)});
  *other.mutable_header() = HeaderOf(8, /*job_id=*/2);
  FakeCall(runs).Send(other.SerializeAsString());
  ASSERT_TRUE(Eventually([&] { return !Posts().empty(); }));
  ASSERT_TRUE(runs.Drain(std::chrono::seconds(60)));
  EXPECT_THAT(Posts(), ElementsAre(HasSubstr(R"("step":77)")));
}

TEST_F(SessionTest, AFailedSyncIsRememberedUntilTheClientIsBack) {
  RunRegistry runs(options_);
  {
    FakeCall call(runs);
    call.Send(Scalars(0, 3, /*sync=*/true));
    disk_.FailNextSync();
    ASSERT_TRUE(call.Send(Scalars(3, 6, /*sync=*/true)).end.has_value());
  }
  EXPECT_EQ(FakeCall(runs).Send(Scalars(3, 6, /*sync=*/true)).responses.synced().data(), 6);
  disk_.Reboot();
  EXPECT_EQ(StepsIn(disk_, "/logs/run"), FirstSteps(6));
}

TEST_F(SessionTest, AnIdleClientOfWriteEndsItsIncident) {
  options_.write_idle_time = std::chrono::milliseconds(20);
  RunRegistry runs(options_);
  v1::WriteRequest request;
  request.set_run("run");
  *request.add_records() = ScalarAt(3);
  request.mutable_records(0)->set_scalar(NAN);
  HandleWrite(runs, Caller(), request.SerializeAsString(), "",
              [](const auto& reply) { EXPECT_TRUE(reply.ok()); });
  EXPECT_TRUE(Eventually(
      [&] { return HasOneIncident(Incident::REASON_NONFINITE, Incident::STATE_ENDED); }));
}

}  // namespace
}  // namespace summaryd
