#include "runtime/spool/peers.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

namespace summaryd::spool {
namespace {

pid_t StartChild() {
  const pid_t pid = fork();
  if (pid == 0) _exit(0);
  return pid;
}

TEST(PeersTest, ARankThatEndedAWhileAgoIsNoLongerMissed) {
  const pid_t first = StartChild();
  const pid_t second = StartChild();
  Peers peers{};
  peers.launcher = getpid();
  peers.most = 1000;
  Recount(peers, 100);
  EXPECT_FALSE(HasLostPeer(peers));
  waitpid(second, nullptr, 0);
  Recount(peers, 105);
  EXPECT_TRUE(HasLostPeer(peers));
  Recount(peers, 107);
  EXPECT_FALSE(HasLostPeer(peers));
  waitpid(first, nullptr, 0);
}

}  // namespace
}  // namespace summaryd::spool
