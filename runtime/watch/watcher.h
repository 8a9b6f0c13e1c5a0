#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/findings/tracker.h"
#include "runtime/watch/diagnosis.h"
#include "runtime/watch/heat_map.h"
#include "runtime/watch/skips.h"
#include "runtime/watch/spikes.h"

namespace summaryd {

// Turns the steps of one watched model into findings, and remembers how its tensors grew. It knows
// no framework. Not thread-safe.
class Watcher {
 public:
  // Adds a site, which is a place in the model that gets checked, and returns its number.
  uint32_t AddSite(const std::string& name, Subject subject);
  // Appends a check to the trace, with what is known of its site.
  void AddCheck(Trace& trace, Check check);

  // Of one optimizer's update. Each is NaN where it is not known.
  struct Sizes {
    double loss = NAN;
    double gradient_norm = NAN;
  };
  struct Step {
    int64_t number = 0;
    double unix_seconds = 0;
    uint64_t order = 0;  // The place in LoggingOrder at which the step ended.
    // A loss scaler's scale after the step. Unset: there is no scaler.
    std::optional<double> scale;
    bool updated = false;  // An optimizer ran, as far as is known.
    uint32_t attempt = 0;
    // These two go to the step's cause; see Watched.
    Replay replay = Replay::kNone;
    std::string note;
    std::vector<Sizes> sizes;  // By optimizer.
    Skips dropped;             // By the watch.
  };
  struct Outcome {
    Harm harm = Harm::kNone;
    bool skipped = false;
    std::string cause;  // For people; empty if there is no harm.
    std::vector<TaggedFinding> findings;
    std::vector<Magnitudes> rows;
  };
  // Saves the step's batch, and returns the file's path or an empty string. It may add sites.
  using SaveEvidence = absl::FunctionRef<std::string()>;
  // Calls `save_evidence` at the first harm of each kind, and at some spikes.
  Outcome Judge(const Trace& trace, const Step& step, SaveEvidence save_evidence);

  // Returns what Judge() would make of the step so far. Changes nothing.
  Diagnosis Preview(const Trace& trace, bool scaled) const;
  // Whether the step has a cause that no open incident explains, and so is worth a replay.
  bool HasNewCause(const Trace& trace, const Diagnosis& diagnosis) const;

  // Whether Judge() would take that for a spike.
  bool IsSpike(size_t optimizer, const Sizes& sizes) const;
  // Whether one of the last few steps was a spike.
  bool is_spiking() const { return steps_since_spike_ < kSpikeSteps; }

  bool has_judged() const { return has_judged_; }

  // The count of the dropped updates that no finding has told of yet.
  std::vector<TaggedFinding> UnreportedSkips();

  // For the end of the watch: reports the sites that have recovered.
  Outcome Finish(const Step& step);

 private:
  // Spikes that are closer together than this are reported as one.
  static constexpr int kSpikeSteps = 10;

  struct Windows {
    SpikeWindow loss{/*least_rise=*/0.1};
    SpikeWindow gradient_norm{/*least_rise=*/2};
  };
  struct Site {
    std::string name;
    Subject subject = Subject::kOutput;
    unsigned from_start = 0;          // The kinds that it held when the watch began.
    std::array<TagHealth, 3> health;  // By Harm. The one for damage also has the magnitudes.
    // The kinds that it has held on steps without damage, by op and source line.
    std::map<std::string, unsigned> familiar;
  };
  // For each site, one bit for each Harm with which it was bad in this step.
  using Reported = std::vector<uint8_t>;

  void ReportChecks(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                    SaveEvidence save_evidence, Reported& reported, Outcome& outcome);
  void DescribeCause(Check& cause, Harm harm, const Trace& trace, const Step& step,
                     SaveEvidence save_evidence);
  void Report(const Check& check, Harm harm, const Step& step, Outcome& outcome);
  void NoteFiniteSites(const Trace& trace, const Reported& reported, const Step& step,
                       Outcome& outcome);
  void FollowScaler(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                    SaveEvidence save_evidence, Outcome& outcome);
  void FollowSizes(const Trace& trace, const Step& step, SaveEvidence save_evidence,
                   Outcome& outcome);
  void FollowSkips(const Step& step, Outcome& outcome);
  // The sites that have grown by at least that factor, with the most grown first.
  std::vector<Growth> Grown(const Trace& trace, int64_t step, double factor) const;
  std::vector<Growth> LeadUp(const Trace& trace, int64_t step) const;
  std::vector<Magnitudes> HeatMapRows(const Trace& trace, const Diagnosis& diagnosis,
                                      const Step& step);
  std::vector<Magnitudes> WithSiteNames(std::vector<Magnitudes> rows);
  static TaggedFinding Recovery(const Site& site, Harm harm, Finding finding, const Step& step);

  std::deque<Site> sites_;  // A deque, so that a reference survives a callback that adds a site.
  std::array<bool, 2> evidence_saved_{};  // For damage, and for a NaN that was contained.
  // The cause of the damage, for as long as each step does damage.
  std::optional<Check> lasting_cause_;
  bool state_is_bad_ = false;
  bool has_judged_ = false;

  HeatMap heat_map_;
  size_t sites_named_ = 0;
  uint64_t rows_ = 0;

  std::vector<Windows> windows_;  // By optimizer.
  int steps_since_spike_ = kSpikeSteps;
  uint64_t spikes_reported_ = 0;
  double spike_reported_unix_seconds_ = 0;
  double highest_spike_ = 0;  // As a multiple of its usual value.
  SkipCounter skip_counter_;

  std::optional<double> scale_;
  int skips_ = 0;
  std::optional<TaggedFinding> first_skip_;
};

}  // namespace summaryd
