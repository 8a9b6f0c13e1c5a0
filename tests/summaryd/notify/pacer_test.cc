#include "summaryd/notify/pacer.h"

#include "tests/support/testing.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""s;
using testing::ElementsAre;

// The seconds between tries that each come as soon as they may.
std::vector<int64_t> Waits(Pacer& pacer, const absl::Status& result, int tries, Instant& now) {
  std::vector<int64_t> waits;
  for (int i = 0; i < tries; ++i) {
    pacer.NoteTry(now, {.status = result, .pause = {}, .answer = ""});
    const Instant next = pacer.Next(/*news=*/false, /*hurry=*/false);
    waits.push_back((next - std::exchange(now, next)) / 1s);
  }
  return waits;
}

TEST(PacerTest, RetriesBackOffToFiveMinutesButNewsGetsAnEarlyTry) {
  Pacer pacer(RateLimitsOf(Receiver::Type::kWebhook), 1s);
  Instant now = Now();
  EXPECT_THAT(Waits(pacer, absl::UnavailableError(""), 11, now),
              ElementsAre(1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300));
  EXPECT_EQ(pacer.Next(/*news=*/true, /*hurry=*/false), now - 299s);
  EXPECT_THAT(Waits(pacer, absl::OkStatus(), 2, now), ElementsAre(0, 0));
}

TEST(PacerTest, NothingCutsAnAskedPauseShort) {
  Pacer pacer(RateLimitsOf(Receiver::Type::kSlack), 1s);
  const Instant now = Now();
  pacer.NoteTry(now, {.status = absl::UnavailableError(""), .pause = 900s, .answer = ""});
  EXPECT_EQ(pacer.Next(/*news=*/true, /*hurry=*/true), now + 900s);
}

TEST(PacerTest, AnHourLongStormIsFewMessagesAndIsThenForgotten) {
  Pacer pacer(RateLimitsOf(Receiver::Type::kEmail), 1s);
  const Instant start = Now();
  Instant now = start;
  EXPECT_THAT(Waits(pacer, absl::OkStatus(), 4, now), ElementsAre(1, 2, 4, 8));
  Waits(pacer, absl::OkStatus(), 32, now);
  EXPECT_GT(now - start, 3600s);
  now += Pacer::kMemory;
  EXPECT_THAT(Waits(pacer, absl::OkStatus(), 1, now), ElementsAre(1));
}

}  // namespace
}  // namespace summaryd
