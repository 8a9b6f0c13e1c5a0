// A Shipper on a thread, and a daemon in the same process.
#include "summaryd/shipper/shipper.h"

#include <future>

#include "runtime/base/limits.h"
#include "runtime/spool/root.h"
#include "runtime/spool/stream_writer.h"
#include "summaryd/server/server.h"
#include "tests/support/fake_disk.h"
#include "tests/support/local_daemon.h"
#include "tests/support/records.h"
#include "tests/support/temp_dir.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using spool::Weight;

void ExpectExactlyOnceAcrossPowerCuts(
    Transport& transport,
    const std::function<void(const std::string&, const DaemonOptions&)>& start_daemon,
    const Task& stop_daemon) {
  const TempDir root;
  const std::string path = spool::JobPath(root.path(), 1);
  v1::StreamHeader header = HeaderOf(7);
  header.set_address("unix:" + root.path() + "/socket");
  auto writer =
      Must(spool::StreamWriter::Create(Must(spool::JobDir::Join(path, kDefaultSpoolCapBytes)), 7,
                                       header.SerializeAsString(), false));
  Shipper::Options options;
  options.job = Must(spool::JobDir::Open(path));
  options.route.transport = &transport;
  ASSERT_TRUE(options.job->TryBecomeShipper());
  auto report = std::async(std::launch::async, [&] { return Shipper(options).Run(); });

  FakeDisk disk;
  DaemonOptions daemon;
  daemon.logdir = "/logs";
  daemon.disk = &disk;
  int64_t steps = 0;
  for (int round = 0; round < 4; ++round) {
    start_daemon(header.address(), daemon);
    for (int i = 0; i < 3000; ++i) {
      v1::Record record = ScalarAt(steps++);
      record.clear_sequence();
      EXPECT_TRUE(writer->lane(Weight::kSmall).Append(record.SerializeAsString(), Weight::kSmall));
    }
    const uint32_t request = writer->RequestFlush();
    EXPECT_TRUE(Eventually([&] { return writer->control().flush_done == request; }));
    if (round == 1) {
      EXPECT_TRUE(Eventually([&] {
        return std::cmp_equal(writer->control().synced[spool::Lane::kData].Load(), steps);
      }));
    }
    if (round == 3) {
      writer->Close("");
      EXPECT_TRUE(Eventually([&] { return writer->control().delivered != 0; }));
    }
    disk.CutPower();
    stop_daemon();
    disk.Reboot();
  }
  writer.reset();
  EXPECT_EQ(report.get().streams_delivered, 1);
  EXPECT_EQ(StepsIn(disk, "/logs/run"), FirstSteps(steps));
  EXPECT_TRUE(spool::ListJobs(root.path()).empty());
}

TEST(ShipperTest, DeliversExactlyOnceAcrossPowerCuts) {
  LocalDaemon daemon;
  ExpectExactlyOnceAcrossPowerCuts(
      daemon, [&](const auto& /*address*/, const auto& options) { daemon.Start(options); },
      [&] { daemon.Stop(); });
}

TEST(ShipperTest, DeliversExactlyOnceAcrossPowerCutsOverGrpc) {
  std::unique_ptr<Server> server;
  ExpectExactlyOnceAcrossPowerCuts(
      *NewGrpcTransport(),
      [&](const auto& address, const auto& options) {
        server = Must(Server::Start(address, options));
      },
      [&] { std::exchange(server, nullptr)->runs().Drain(std::chrono::seconds(60)); });
}

}  // namespace
}  // namespace summaryd
