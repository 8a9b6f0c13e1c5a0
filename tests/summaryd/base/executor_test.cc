#include "summaryd/base/executor.h"

#include <atomic>
#include <future>

#include "tests/support/testing.h"

namespace summaryd {
namespace {

TEST(ExecutorTest, AStrandRunsItsTasksOneAtATimeInOrder) {
  std::vector<int> seen;
  std::promise<void> done;
  Executor executor(4);
  const auto strand = std::make_shared<Strand>(executor);
  for (int i = 0; i < 5000; ++i) strand->Post([&seen, i] { seen.push_back(i); });
  strand->Post([&] { done.set_value(); });
  done.get_future().wait();
  EXPECT_EQ(seen.size(), 5000);
  EXPECT_TRUE(std::ranges::is_sorted(seen));
}

TEST(ExecutorTest, AnEndlessStrandDoesNotStarveAnother) {
  std::atomic<bool> other_ran = false;
  Task again;
  Executor executor(1);
  const auto busy = std::make_shared<Strand>(executor);
  again = [&] { busy->Post(again); };
  busy->Post(again);
  std::make_shared<Strand>(executor)->PostAfter(std::chrono::milliseconds(1),
                                                [&] { other_ran = true; });
  EXPECT_TRUE(Eventually([&] { return other_ran.load(); }));
  executor.Stop();
}

TEST(ExecutorTest, ABlockedTaskDoesNotHoldUpATimer) {
  std::promise<void> fired;
  std::promise<void> done;
  Executor executor(2);
  executor.Post([&] { fired.set_value(); }, std::chrono::milliseconds(5));
  executor.Post([&] {
    fired.get_future().wait();
    done.set_value();
  });
  EXPECT_EQ(done.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
}

}  // namespace
}  // namespace summaryd
