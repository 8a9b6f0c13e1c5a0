#include "summaryd/notify/receiver_queue.h"

#include <future>

#include "tests/support/testing.h"

namespace summaryd {
namespace {

void IgnoreTry(const Message& /*sent*/, const Outcome& /*outcome*/, bool /*settled*/) {}

TEST(ReceiverQueueTest, AMessageWithADeadlineCutsTheWaitForADigestShort) {
  Receiver slack;
  slack.type = Receiver::Type::kSlack;
  std::atomic<int> sends = 0;
  ReceiverQueue queue(slack, {.send = [&](const auto&...) {
                        return Outcome{
                            .status = {}, .pause = {}, .answer = std::to_string(++sends)};
                      }});
  for (const uint64_t sent : {1, 2, 3}) {
    Message urgent;
    urgent.longest_wait = Duration();
    EXPECT_LE(queue.Submit(std::to_string(sent), urgent, IgnoreTry).wait, std::chrono::seconds(1));
    ASSERT_TRUE(Eventually([&] { return queue.Status().delivered() == sent; }));
  }
}

TEST(ReceiverQueueTest, AMessageThatIsBeingSentHasNoWaitAhead) {
  std::promise<void> started;
  std::promise<void> answered;
  ReceiverQueue queue({}, {.send = [&](const auto&...) {
                        started.set_value();
                        answered.get_future().wait();
                        return Outcome();
                      }});
  queue.Submit("a", {}, IgnoreTry);
  started.get_future().wait();
  EXPECT_EQ(queue.Replace("a", {}).wait, Duration());
  answered.set_value();
}

}  // namespace
}  // namespace summaryd
