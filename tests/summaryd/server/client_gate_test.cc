#include "summaryd/server/client_gate.h"

#include <map>

#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::Key;

TEST(ClientGateTest, LimitsStreamsForEachClientAndInAll) {
  ClientGate gate({.streams = 3, .streams_per_client = 2});
  std::vector<ClientGate::Place> places = {Must(gate.Admit("a")), Must(gate.Admit("a"))};
  EXPECT_THAT(gate.Admit("a").status(),
              FailsWith("this connection is at its limit of 2 open streams"));
  places.push_back(Must(gate.Admit("b")));
  EXPECT_THAT(gate.Admit("c").status(), FailsWith("the daemon is at its limit of 3 open streams"));
  places.clear();
  EXPECT_TRUE(gate.Admit("a").ok());
}

TEST(ClientGateTest, AClientWaitsBehindItsOwnRequestsAlone) {
  ClientGate gate({.turns_per_client = 2});
  std::map<std::string, ClientGate::Turn> running;
  for (const std::string request : {"a1", "a2", "a3", "b1"}) {
    gate.AwaitTurn(request.substr(0, 1), [&running, request](ClientGate::Turn turn) {
      running[request] = std::move(turn);
    });
  }
  EXPECT_THAT(running, ElementsAre(Key("a1"), Key("a2"), Key("b1")));
  running.extract("a1");
  EXPECT_THAT(running, ElementsAre(Key("a2"), Key("a3"), Key("b1")));
}

}  // namespace
}  // namespace summaryd
