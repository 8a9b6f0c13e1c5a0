#include "runtime/writer/destination.h"

#include <cstdlib>

#include "tests/support/testing.h"

namespace summaryd {
namespace {

TEST(DestinationTest, DerivesTheRunsNameFromTheLogDir) {
  EXPECT_EQ(DeriveRunName("/home/me/runs/a/b/", "/home/me"), "runs/a/b");
  EXPECT_EQ(DeriveRunName("/home/me/x/../runs", "/home/me"), "runs");
  EXPECT_EQ(DeriveRunName("/data/runs/a", "/home/me"), "runs/a");
  EXPECT_EQ(DeriveRunName("/home/me/.", "/home/me"), "home/me");
  EXPECT_EQ(DeriveRunName("/data", "/home/me"), "data");
  EXPECT_EQ(DeriveRunName("/", "/home/me"), "root");
  EXPECT_EQ(DeriveRunName("/home/me/a\n\xFF", "/home/me"), "a_\uFFFD");
}

TEST(DestinationTest, RefusesACapThatIsNoNumber) {
  setenv("SUMMARYD_SPOOL_CAP_MB", "2GB", 1);
  EXPECT_THAT(ResolveDestination({}).status(), FailsWith("SUMMARYD_SPOOL_CAP_MB is \"2GB\""));
  unsetenv("SUMMARYD_SPOOL_CAP_MB");
}

TEST(DestinationTest, RefusesAWebhookThatCouldNeverBePostedTo) {
  setenv("SUMMARYD_WEBHOOK", "127.0.0.1:9000/hook", 1);
  EXPECT_THAT(ResolveDestination({}).status(), FailsWith("SUMMARYD_WEBHOOK is not an http"));
  unsetenv("SUMMARYD_WEBHOOK");
}

}  // namespace
}  // namespace summaryd
