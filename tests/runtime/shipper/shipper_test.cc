// A Shipper on a thread, a daemon in the same process, and gRPC between them.
#include "runtime/shipper/shipper.h"

#include <future>

#include "runtime/base/limits.h"
#include "runtime/spool/root.h"
#include "runtime/spool/stream_writer.h"
#include "summaryd/ingest/server.h"
#include "tests/support/fake_disk.h"
#include "tests/support/records.h"
#include "tests/support/temp_dir.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using spool::Weight;

TEST(ShipperTest, DeliversExactlyOnceAcrossDaemonsAndPowerCuts) {
  const TempDir root;
  const std::string path = spool::JobPath(root.path(), 1);
  v1::StreamHeader header = HeaderOf(7);
  header.set_address("unix:" + root.path() + "/socket");
  auto writer =
      Must(spool::StreamWriter::Create(Must(spool::JobDir::Join(path, kDefaultSpoolCapBytes)), 7,
                                       header.SerializeAsString(), false));
  const std::unique_ptr<Transport> transport = NewGrpcTransport();
  Shipper::Options options;
  options.job = Must(spool::JobDir::Open(path));
  options.route.transport = transport.get();
  ASSERT_TRUE(options.job->TryBecomeShipper());
  auto report = std::async(std::launch::async, [&] { return Shipper(options).Run(); });

  FakeDisk disk;
  DaemonOptions daemon;
  daemon.logdir = "/logs";
  daemon.disk = &disk;
  int64_t steps = 0;
  for (int round = 0; round < 4; ++round) {
    const std::unique_ptr<Server> server = Must(Server::Start(header.address(), daemon));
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
    server->Drain(std::chrono::seconds(60), false);
    disk.Reboot();
  }
  writer.reset();
  EXPECT_EQ(report.get().streams_delivered, 1);
  EXPECT_EQ(StepsIn(disk, "/logs/run"), FirstSteps(steps));
  EXPECT_TRUE(spool::ListJobs(root.path()).empty());
}

}  // namespace
}  // namespace summaryd
