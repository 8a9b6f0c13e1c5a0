#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/findings/tracker.h"
#include "runtime/watch/curves.h"
#include "runtime/watch/diagnosis.h"
#include "runtime/watch/ended_step.h"
#include "runtime/watch/growth.h"
#include "runtime/watch/heat_map.h"
#include "runtime/watch/skips.h"
#include "runtime/watch/spikes.h"

namespace summaryd {

// Turns the steps of one watched model into findings. It follows the health of each site itself,
// and passes each step on to the classes that follow spikes, skips, the heat map and the curves. It
// knows no framework. Not thread-safe.
class Watcher {
 public:
  // See Watched. With `by_flags`, the options that a note names become flags.
  void SetUser(std::string framework, bool by_flags) {
    framework_ = std::move(framework);
    by_flags_ = by_flags;
  }
  Curves& curves() { return curves_; }

  // Adds a site, which is a place in the model that gets checked, and returns its number.
  uint32_t AddSite(const std::string& name, Subject subject);
  // Appends a check to the trace, with what is known of its site.
  void AddCheck(Trace& trace, Check check);

  using Step = EndedStep;
  using Sizes = UpdateSizes;
  struct Outcome {
    Harm harm = Harm::kNone;
    bool skipped = false;
    std::string cause;  // For people; empty if there is no harm.
    std::vector<TaggedFinding> findings;
    std::vector<Magnitudes> rows;
  };
  // Calls `save_evidence` at the first harm of each kind, and at some spikes.
  Outcome Judge(const Trace& trace, const Step& step, SaveEvidence save_evidence);

  // Reports the damage that a step has done so far, if its cause is new. If the whole step does
  // damage, Judge() repeats those findings and counts none twice. If not, it takes them back.
  std::vector<TaggedFinding> JudgeEarly(const Trace& trace, const Step& step,
                                        SaveEvidence save_evidence);

  // Takes what is no training step: one evaluation call, or the check of a copy of the weights.
  Outcome JudgeApart(const Trace& trace, const Step& step, SaveEvidence save_evidence);

  // Returns what Judge() would make of the step so far. Changes nothing.
  Diagnosis Preview(const Trace& trace, bool scaled) const;
  // Whether the step has a cause that no open incident explains, and so is worth a replay.
  bool HasNewCause(const Trace& trace, const Diagnosis& diagnosis) const;

  // Whether Judge() would take those sizes for a spike.
  bool IsSpike(size_t optimizer, const Sizes& sizes) const {
    return spikes_.IsSpike(optimizer, sizes);
  }
  // Whether one of the last few steps was a spike.
  bool is_spiking() const { return spikes_.is_spiking(); }

  bool has_judged() const { return has_judged_; }

  // The count of the dropped updates that no finding has told of yet.
  std::vector<TaggedFinding> UnreportedSkips();

  // For the end of the watch: reports the sites that have recovered.
  Outcome Finish(const Step& step);

 private:
  // For a site that went bad outside the training steps, which say nothing of its recovery.
  struct Apart {
    bool evaluating = false;
    bool has_been_clean = false;  // It was looked at again after a later step, and was finite.
    uint64_t bad_at = 0;          // As `steps_` counts.
    uint64_t period = 0;          // The most steps that have passed between two bad looks.
  };
  struct Site {
    std::string name;
    Subject subject = Subject::kOutput;
    unsigned from_start = 0;                    // The kinds that it held when the watch began.
    std::array<TagHealth, 3> health;            // By Harm. The entry for damage has the magnitudes.
    std::array<std::optional<Apart>, 3> apart;  // By Harm.
    // What a replay blamed, in the last evaluation that spoiled this site and was replayed.
    std::optional<Check> evaluation_cause;
    std::optional<Sample> first_magnitude;
    uint64_t finite_at = 0;  // When it last had a magnitude, as `steps_` counts.
    // The kinds that it has held on steps without damage, by op and source line.
    std::map<std::string, unsigned> familiar;
  };
  // For each site, one bit for each Harm with which it was bad in this step.
  using Reported = std::vector<uint8_t>;

  // What JudgeEarly() has made of the step that is under way.
  struct Early {
    Outcome outcome;
    Reported reported;
    std::deque<Site> sites_before;
    std::array<bool, 2> evidence_saved_before{};
  };

  // Returns the sites that stay reported.
  Reported EndEarly(bool damaged, const Step& step, Outcome& outcome);
  void ReportChecks(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                    SaveEvidence save_evidence, Reported& reported, Outcome& outcome);
  void DescribeCause(Check& cause, Harm harm, const Trace& trace, const Step& step,
                     SaveEvidence save_evidence, Outcome& outcome);
  void Report(const Check& check, Harm harm, const Step& step, Outcome& outcome);
  // Returns the cause that is known of an evaluation's bad values, if its incident is still open.
  const Check* KnownEvaluationCause(const Trace& trace) const;
  void NoteApart(uint32_t site, Harm harm, bool evaluating);
  // For a bad check of a training step, which may hold evaluation calls too.
  void NoteWhere(const Check& check, Harm harm);
  void NoteCleanApart(const Trace& trace, const Reported& reported, const Step& step,
                      Outcome& outcome);
  bool MayRecover(const Site& site, Harm harm) const;
  void NoteFiniteSites(const Trace& trace, const Reported& reported, const Step& step,
                       Outcome& outcome);
  void FollowScaler(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                    SaveEvidence save_evidence, Outcome& outcome);
  void FollowSizes(const Trace& trace, const Step& step, SaveEvidence save_evidence,
                   Outcome& outcome);
  void FollowSkips(const Step& step, Outcome& outcome);
  // Each site's recent magnitudes, up to this step's.
  std::vector<Growth> Histories(const Trace& trace, int64_t step) const;
  // Each site's magnitudes before this step.
  std::vector<Past> Pasts() const;
  // Marks the findings as this watch's.
  void Sign(std::vector<TaggedFinding>& findings) const;
  static uint32_t NextNumber();
  static TaggedFinding Recovery(const Site& site, Harm harm, Finding finding, const Step& step);

  uint32_t number_ = NextNumber();  // See Finding.watch.
  std::deque<Site> sites_;  // A deque, so that a reference survives a callback that adds a site.
  std::array<bool, 2> evidence_saved_{};  // For damage, and for a NaN that was contained.
  // The cause of the damage, for as long as each step does damage.
  std::optional<Check> lasting_cause_;
  std::optional<Early> early_;
  bool has_taken_back_ = false;
  bool state_is_bad_ = false;
  bool has_judged_ = false;
  uint64_t steps_ = 0;               // That Judge() has taken.
  std::vector<uint32_t> bad_apart_;  // The sites that have an entry in `apart`, or once had.
  double learning_rate_ = 0;         // The largest of the latest step that told any.
  std::string framework_;
  bool by_flags_ = false;

  Curves curves_;
  HeatMap heat_map_;
  SpikeReporter spikes_;
  SkipCounter skip_counter_;
  ScalerSkips scaler_skips_;
};

}  // namespace summaryd
