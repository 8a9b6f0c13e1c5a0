#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "runtime/findings/spike_detector.h"
#include "runtime/findings/tracker.h"
#include "summaryd/alerts/verdict.h"
#include "summaryd/events/event_encoder.h"

namespace summaryd {

// Where a bad value stands in its tag's trouble. A watch's stall leaves all of it unset.
struct Episode {
  bool restarted = false;  // These two are as in Finding.
  uint64_t occurrences = 0;
  uint64_t streak = 0;  // The bad values in a row, and the order number of the first.
  uint64_t streak_order = 0;
};

// A tag is out of its bound or has spiked, or is in order again.
struct Breach {
  Reason reason;
  bool recovered;
  Verdict verdict;
  v1::Incident::Tensor tensor;  // Its name, step, counts, value, complaint and recent values.
  Episode episode = {};         // NOLINT(readability-redundant-member-init): a recovery has none
};

// Applies the `bound` and `spike` rules to one stream's values. Not thread-safe.
class ValueMonitor {
 public:
  using IsHeld = std::function<bool(Reason reason, const std::string& tag)>;
  using OnBreach = absl::FunctionRef<void(const Breach&)>;

  // Whether any of those rules applies to the run.
  static bool IsNeeded(Rules rules, const std::string& run);

  // `rules` outlive the monitor. `is_held` tells whether an incident waits for a tag to recover.
  ValueMonitor(Rules rules, std::string run, IsHeld is_held)
      : rules_(rules), run_(std::move(run)), is_held_(std::move(is_held)) {}

  // Takes any record of the data lane.
  void Observe(const v1::Record& record, OnBreach on_breach);
  // The fast path for a scalar. If its tag is known and in order, and it breaches nothing, this
  // calls `store`. It observes the scalar only if that returns true, and then returns true itself.
  bool TryObserve(const PlainScalar& scalar, absl::FunctionRef<bool()> store);
  // For the end of the stream: reports the tags that have recovered.
  void Settle(OnBreach on_breach);

 private:
  static constexpr std::array kReasons = {v1::Incident::REASON_BOUND, v1::Incident::REASON_SPIKE};
  struct Check {
    // Adds a value to the window of a spike rule.
    void Remember(double value, bool is_spike);

    const Rule* rule = nullptr;  // Null if the rule that opened its incident is gone.
    TagHealth health;
    std::optional<SpikeDetector> spikes;  // Set if `rule` is a spike rule.
    uint64_t spikes_in_a_row = 0;
    bool restarted = false;  // A finding said so, and the rule has yet to count a breach.
  };
  using Checks = std::vector<std::pair<Reason, Check>>;

  Checks& ChecksOf(const std::string& tag);

  Rules rules_;
  std::string run_;
  IsHeld is_held_;
  absl::flat_hash_map<std::string, Checks> tags_;
};

}  // namespace summaryd
