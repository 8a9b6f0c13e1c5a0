// From a job's values to a receiver's messages, with a clock that the test moves.
#include "summaryd/alerts/grouping.h"

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "runtime/wire/encode.h"
#include "summaryd/alerts/incident_book.h"
#include "summaryd/notify/pending.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::SizeIs;
using v1::Incident;

// A job whose ranks log values, a daemon, and one receiver that takes every message at once.
class Simulation {
 public:
  struct Heard {
    Message message;
    double seconds;
  };

  explicit Simulation(uint32_t ranks = 1) : ranks_(ranks) {
    receiver_.repeat = {};
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      ranks_[rank].header = HeaderOf(rank + 1, /*job_id=*/1, rank);
      book_.jobs().Connect(ranks_[rank].header, now_);
    }
  }

  // The finding, if there is one, stays with the rank until Deliver().
  void Log(const std::string& tag, double value, int64_t step, uint32_t rank = 0) {
    Rank& state = ranks_[rank];
    now_ += 1e-6;
    if (const auto finding = Track(state.tags[tag], Reading::Of(value), step, now_)) {
      v1::Record& record = state.unsent.emplace_back();
      record.ParseFromString(
          EncodeFinding({.tag = tag, .step = step, .wall_time_unix_seconds = now_}, *finding));
      record.set_sequence(++state.sequence);
    }
  }

  void Deliver(uint32_t rank) {
    for (const v1::Record& record : std::exchange(ranks_[rank].unsent, {}))
      book_.Apply(ranks_[rank].header, record, {});
  }

  // Delivers every rank's findings, and sends the messages that fall due within that time.
  void Wait(int seconds) {
    for (uint32_t rank = 0; rank < ranks_.size(); ++rank) Deliver(rank);
    Notify();
    for (; seconds > 0; --seconds) {
      ++now_;
      Notify();
    }
  }

  void Exit(v1::Exit::Kind kind) {
    Wait(0);
    v1::Record exit = ExitAt(0, kind);
    exit.set_wall_time_unix_seconds(now_);
    for (const Rank& rank : ranks_) book_.Apply(rank.header, exit, {});
    Notify();
  }

  std::vector<std::string> Firsts() const {
    std::vector<std::string> names;
    for (const Incident& incident : book_.index().incidents())
      names.push_back(absl::StrCat(incident.first().name(), "@", incident.step()));
    std::ranges::sort(names);
    return names;
  }

  // When a message first named the tag.
  std::optional<double> NamedAt(const std::string& tag) const {
    for (const Heard& one : heard_) {
      if (std::ranges::count(one.message.incident.names(), tag) > 0) return one.seconds;
    }
    return std::nullopt;
  }

  // Whether the tag is in an incident whose loss a message has named.
  bool IsSpreadOfAToldLoss(const std::string& tag) const {
    return std::ranges::any_of(book_.index().incidents(), [&](const Incident& incident) {
      return std::ranges::count(incident.followed(), tag, &Incident::Tensor::name) > 0 &&
             std::ranges::any_of(incident.names(), [&](const std::string& name) {
               return IsLossTag(name) && NamedAt(name);
             });
    });
  }

  const std::vector<Heard>& heard() const { return heard_; }
  double now() const { return now_; }

 private:
  struct Rank {
    v1::StreamHeader header;
    std::map<std::string, TagHealth> tags;
    std::vector<v1::Record> unsent;
    uint64_t sequence = 0;
  };

  void Notify() {
    for (Incident* incident : book_.index().Find([](const Incident&) { return true; })) {
      while (const auto pending =
                 PendingFor(receiver_, *incident, book_.ledger().IsLive(*incident), now_)) {
        if (pending->due_unix_seconds > now_) break;
        heard_.push_back({.message = MakeMessage(*pending, *incident, ""), .seconds = now_});
        NoteTold(MutableDeliveryOf(*incident, ""), heard_.back().message, now_);
      }
    }
  }

  std::vector<Rank> ranks_;
  IncidentBook book_;
  Receiver receiver_;
  std::vector<Heard> heard_;
  double now_ = 1e9;
};

TEST(GroupingTest, ATagJoinsOnlyIfItWasFiniteAtNoMoreThanOneStepSince) {
  for (const int finite_steps : {0, 1, 2, 60}) {
    Simulation job;
    for (int step = -5; step <= finite_steps + 1; ++step) {
      job.Log("loss", step > finite_steps ? NAN : 1, step);
      job.Log("precision", step >= 0 ? NAN : 1, step);
    }
    job.Wait(0);
    EXPECT_THAT(job.Firsts(), SizeIs(finite_steps <= 1 ? 1 : 2)) << finite_steps;
  }
}

TEST(GroupingTest, OneCauseOn500TagsAnd256RanksIsOneMessage) {
  Simulation job(256);
  for (int step = 0; step < 4; ++step) {
    for (uint32_t rank = 0; rank < 256; ++rank) {
      const bool bad = step >= (rank == 77 ? 2 : 3);
      job.Log("loss", bad ? NAN : 1, step, rank);
      for (int tag = 0; tag < 500; ++tag)
        job.Log(absl::StrCat("w", tag), bad ? NAN : 1, step, rank);
    }
    job.Wait(40);
  }
  job.Exit(v1::Exit::KIND_NORMAL);
  ASSERT_THAT(job.heard(), SizeIs(1));
  EXPECT_EQ(job.heard()[0].message.incident.first().rank(), 77);
}

TEST(GroupingTest, RanksGiveTheSameIncidentsInAnyOrderOfArrival) {
  std::vector<uint32_t> order = {0, 1, 2};
  do {
    Simulation job(3);
    for (int step = 0; step < 40; ++step) {
      for (uint32_t rank = 0; rank < 3; ++rank) {
        job.Log("loss", step >= (rank == 2 ? 20 : 21) ? NAN : 1, step, rank);
        job.Log("accuracy", rank == 1 && step >= 10 ? NAN : 1, step, rank);
        if (rank == 0) job.Log("precision", NAN, step, rank);
      }
    }
    for (const uint32_t rank : order) job.Deliver(rank);
    EXPECT_THAT(job.Firsts(), ElementsAre("accuracy@10", "loss@20", "precision@0"));
  } while (std::ranges::next_permutation(order).found);
}

TEST(GroupingTest, FollowUpsDoubleTheirGapButALossWaits30SecondsAtMost) {
  Simulation job;
  for (int i = 0; i < 1000; ++i) {
    job.Log(absl::StrCat("class", i), NAN, i);  // A new tag has had no finite step, so it joins.
    job.Wait(1);
  }
  std::vector<int> gaps;
  for (size_t i = 1; i < job.heard().size(); ++i)
    gaps.push_back(static_cast<int>(job.heard()[i].seconds - job.heard()[i - 1].seconds));
  EXPECT_THAT(gaps, ElementsAre(30, 60, 120, 240, 480));
  job.Log("Loss/train", NAN, 1000);
  job.Wait(30);
  EXPECT_TRUE(job.NamedAt("Loss/train"));
  EXPECT_TRUE(job.NamedAt("class999"));
}

// Tags are logged at their own paces, with their own ways to count steps, and go bad and get well
// at random. Returns the time at which each first went bad.
std::map<std::string, double> LogAtRandom(Simulation& job, uint32_t ranks, std::mt19937& random) {
  const std::vector<std::string> tags = {"loss", "val/loss", "grad_norm", "acc",
                                         "a",    "b",        "c",         "d"};
  const unsigned flips = 2 + (random() % 200);
  std::map<std::string, double> first_bad;
  std::set<std::pair<std::string, uint32_t>> bad;
  for (int step = 0; step < 150; ++step) {
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      for (size_t i = 0; i < tags.size(); ++i) {
        const int period = i % 2 == 0 ? 1 : static_cast<int>(3 * i);
        if (step % period != 0) continue;
        if (random() % flips == 0 && bad.erase({tags[i], rank}) == 0) bad.emplace(tags[i], rank);
        const bool is_bad = bad.contains({tags[i], rank});
        job.Log(tags[i], is_bad ? NAN : 1, step / period, rank);
        if (is_bad) first_bad.try_emplace(tags[i], job.now());
      }
    }
    job.Wait(static_cast<int>(random() % 4));
  }
  return first_bad;
}

TEST(GroupingTest, InAnySequenceEachBadTagAndEachFailureIsToldInFewMessages) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const uint32_t ranks = 1 + (seed % 3);
    Simulation job(ranks);
    const std::map<std::string, double> first_bad = LogAtRandom(job, ranks, random);
    job.Exit(seed % 2 == 0 ? v1::Exit::KIND_FAILED : v1::Exit::KIND_NORMAL);
    for (const auto& [tag, seconds] : first_bad) {
      if (job.IsSpreadOfAToldLoss(tag)) continue;
      ASSERT_TRUE(job.NamedAt(tag)) << tag;
      EXPECT_TRUE(!IsLossTag(tag) || *job.NamedAt(tag) < seconds + 31) << tag;
    }
    EXPECT_EQ(std::ranges::count_if(
                  job.heard(), [](const auto& one) { return one.message.incident.has_exit(); }),
              seed % 2 == 0 ? 1 : 0);
    // In these 450 s at most, the doubling hold lets a tag open and resolve only 3 times.
    EXPECT_LE(job.heard().size(), (7 * first_bad.size() * ranks) + 1);
  }
}

}  // namespace
}  // namespace summaryd
