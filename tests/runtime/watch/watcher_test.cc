#include "runtime/watch/watcher.h"

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "tests/runtime/watch/checks.h"

namespace summaryd {
namespace {

// A watcher of a block with one layer. A step is written as the names of its bad tensors.
class WatchedBlock {
 public:
  WatchedBlock() {
    using enum Subject;
    for (const auto& [name, subject] :
         std::vector<std::pair<std::string, Subject>>{{"x", kInput},
                                                      {"block.fc", kOutput},
                                                      {"block", kOutput},
                                                      {"loss", kLoss},
                                                      {"grad", kGradient},
                                                      {"weight", kWeight}}) {
      sites_[name] = With(CheckOf(subject), &Check::site, watcher_.AddSite(name, subject));
    }
  }

  Trace TraceOf(const std::vector<std::string>& bad) {
    Trace trace;
    const uint64_t start = LoggingOrder::Next();
    for (const std::string& name : bad) {
      Check check = With(sites_.at(name), &Check::order, LoggingOrder::Next());
      if (name == "block") check.call_order = start;
      if (name == "block.fc" && bad.front() == "x") check.given = kNan;
      watcher_.AddCheck(trace, std::move(check));
    }
    return trace;
  }

  // Steps are 10 s apart. Returns the findings, each as its name and what is special about it.
  std::vector<std::string> Run(const std::vector<std::string>& bad,
                               std::optional<double> scale = std::nullopt) {
    const Trace trace = TraceOf(bad);
    Watcher::Step step;
    step.number = steps_++;
    step.unix_seconds = 10.0 * steps_;
    step.order = LoggingOrder::Next();
    step.scale = scale;
    step.updated = true;
    const auto save = [&] {
      // Python code can run here, on this thread or another, and meet new sites.
      for (int i = 0; i < 1000; ++i) watcher_.AddSite(absl::StrCat("new", i), Subject::kInput);
      return std::string("batch.pt");
    };
    std::vector<std::string> lines;
    for (const auto& [tag, number, seconds, finding] : watcher_.Judge(trace, step, save).findings) {
      lines.push_back(absl::StrCat(
          tag,
          std::array{"", " contained", " harmless", " stalled"}[static_cast<size_t>(finding.harm)],
          finding.recovered ? " recovered" : "",
          finding.watched->made && !finding.recovered ? " made" : "",
          finding.watched->evidence.empty() || finding.recovered ? "" : " saved"));
    }
    return lines;
  }

  bool IsWorthAReplay(const std::vector<std::string>& bad) {
    const Trace trace = TraceOf(bad);
    return watcher_.HasNewCause(trace, watcher_.Preview(trace, /*scaled=*/false));
  }

 private:
  Watcher watcher_;
  std::map<std::string, Check> sites_;
  int steps_ = 0;
};

TEST(WatcherTest, ReportsTheLastOfTheseSteps) {
  using Names = std::vector<std::string>;
  const std::vector<std::pair<std::vector<Names>, Names>> cases = {
      {{{}}, {}},
      {{{"x"}}, {"x harmless"}},
      {{{"block.fc"}}, {"block.fc contained made saved"}},
      {{{"x", "block.fc", "loss"}}, {"x made saved", "block.fc", "loss"}},
      // The block was given finite values, but only passes on what its layer made.
      {{{"block.fc", "block", "loss"}}, {"block.fc made saved", "block", "loss"}},
      // A harmless value gets no finding of its own in a step that does damage.
      {{{"x"}, {"x", "loss"}}, {"loss made saved"}},
      // Once a weight is bad, no layer is said to make NaN, and the first cause is told again.
      {{{"grad", "weight"}, {"block.fc", "loss"}}, {"block.fc", "loss", "grad made saved"}},
      {{{"loss"}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}, {"loss recovered"}},
  };
  for (const auto& [steps, expected] : cases) {
    WatchedBlock block;
    Names findings;
    for (const Names& bad : steps) findings = block.Run(bad);
    EXPECT_EQ(findings, expected);
  }
}

TEST(WatcherTest, AScalerStallsAtThirtySkipsInARow) {
  WatchedBlock block;
  double scale = 1e12;
  for (int skip = 1; skip <= kMaxSkips + 5; ++skip) {
    EXPECT_EQ(std::ranges::count(block.Run({"grad"}, scale /= 2), "grad stalled made saved"),
              skip == kMaxSkips ? 1 : 0)
        << skip;
  }
  EXPECT_THAT(block.Run({}, scale), testing::ElementsAre("grad stalled recovered"));
}

TEST(WatcherTest, ACauseIsReplayedOnceUntilItHasRecovered) {
  WatchedBlock block;
  EXPECT_FALSE(block.IsWorthAReplay({"x"}));
  EXPECT_TRUE(block.IsWorthAReplay({"block.fc", "loss"}));
  block.Run({"block.fc", "loss"});
  EXPECT_FALSE(block.IsWorthAReplay({"block.fc", "loss"}));
  EXPECT_TRUE(block.IsWorthAReplay({"grad"}));
  for (int step = 0; step < 10; ++step) block.Run({});
  EXPECT_TRUE(block.IsWorthAReplay({"block.fc", "loss"}));
}

}  // namespace
}  // namespace summaryd
