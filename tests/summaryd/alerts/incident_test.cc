#include "summaryd/alerts/incident.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace summaryd {
namespace {

using v1::Incident;
using v1::Watched;

// The clocks say that the higher rank was later.
Incident::Tensor Logged(uint32_t rank, const std::string& name, double seconds) {
  Incident::Tensor tensor;
  tensor.set_name(name);
  tensor.set_step(7);
  tensor.set_rank(rank);
  tensor.set_stream_id(rank + 1);
  tensor.set_seen_unix_seconds((1000.0 * rank) + seconds);
  return tensor;
}

Incident::Tensor Seen(uint32_t rank, Watched::Phase phase, uint64_t order, bool exchanged = false) {
  Incident::Tensor tensor =
      Logged(rank, "layer" + std::to_string(order), static_cast<double>(order));
  tensor.set_backdated(true);
  tensor.mutable_watched()->set_phase(phase);
  tensor.mutable_watched()->set_order(order);
  tensor.mutable_watched()->set_exchanged(exchanged);
  return tensor;
}

// In every way that the ranks' findings, each in its own order, can arrive.
void ExpectFirst(const std::vector<std::vector<Incident::Tensor>>& ranks, uint32_t rank,
                 const std::string& name) {
  std::vector<size_t> turns;
  for (size_t i = 0; i < ranks.size(); ++i) turns.insert(turns.end(), ranks[i].size(), i);
  do {
    Incident incident;
    std::vector<size_t> next(ranks.size());
    for (const size_t turn : turns) {
      AddRank(incident, static_cast<uint32_t>(turn));
      AddTensor(incident, ranks[turn][next[turn]++]);
    }
    ASSERT_EQ(incident.first().rank(), rank);
    ASSERT_EQ(incident.first().name(), name);
  } while (std::ranges::next_permutation(turns).found);
}

TEST(IncidentTest, ARanksOwnGradientGoesBeforeExchangedOnesAndLoggedNorms) {
  const auto innocent = [](uint32_t rank) {
    return std::vector{Logged(rank, "norm", 30), Seen(rank, Watched::PHASE_BACKWARD, 20, true)};
  };
  ExpectFirst(
      {innocent(0), innocent(1), {Logged(2, "norm", 30), Seen(2, Watched::PHASE_BACKWARD, 9)}}, 2,
      "layer9");
}

TEST(IncidentTest, AForwardPassThatSpansRanksIsOrderedByItsChecks) {
  ExpectFirst({{Seen(0, Watched::PHASE_FORWARD, 5)},
               {Seen(1, Watched::PHASE_FORWARD, 3), Seen(1, Watched::PHASE_FORWARD, 5)}},
              1, "layer3");
}

TEST(IncidentTest, ATagThatIsBadOnOneRankAloneGoesFirst) {
  ExpectFirst({{Logged(0, "norm", 1)},
               {Logged(1, "norm", 1)},
               {Logged(2, "norm", 1), Logged(2, "loss", 2)}},
              2, "loss");
}

TEST(IncidentTest, TheLoneRankIsFoundAmongMoreThanAreListed) {
  for (const uint32_t culprit : {0, 49, 199}) {
    for (const int losses_turn : {0, 1, 2}) {
      Incident incident;
      for (int turn = 0; turn < 3; ++turn) {
        for (uint32_t rank = 0; rank < 200; ++rank) {
          if (turn == losses_turn && rank != culprit) continue;
          AddRank(incident, rank);
          AddTensor(
              incident,
              Logged(rank, turn == losses_turn ? "loss" : "norm" + std::to_string(turn), turn));
        }
      }
      EXPECT_EQ(incident.first().name(), "loss");
      EXPECT_EQ(incident.first().rank(), culprit);
      EXPECT_EQ(incident.followed_size(), 50);
    }
  }
}

TEST(IncidentTest, WhatIsAlikeOnAllRanksGoesToTheLowest) {
  const auto both = [](uint32_t rank) {
    return std::vector{Logged(rank, "loss", 1), Logged(rank, "norm", 2)};
  };
  ExpectFirst({both(0), both(1), both(2)}, 0, "loss");
}

}  // namespace
}  // namespace summaryd
