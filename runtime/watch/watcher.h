#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/findings/tracker.h"
#include "runtime/watch/diagnosis.h"
#include "runtime/watch/heat_map.h"

namespace summaryd {

// Turns the steps of one watched model into findings, and remembers how its tensors grew. It knows
// no framework. Not thread-safe.
class Watcher {
 public:
  static constexpr int kMaxSkips = 30;

  // The number for a place, which is the same each time. Any name will do.
  uint32_t Site(const std::string& name, Subject subject);

  struct Step {
    int64_t number = 0;
    double unix_seconds = 0;
    // A loss scaler's scale after the step. Unset: there is none.
    std::optional<double> scale;
    bool updated = false;  // An optimizer ran, as far as is known.
    uint32_t attempt = 0;
  };
  struct Outcome {
    Harm harm = Harm::kNone;
    bool skipped = false;
    std::string cause;  // For people; empty if there is no harm.
    std::vector<TaggedFinding> findings;
    std::vector<Magnitudes> rows;
  };
  // `save_evidence` is called at the first harm of each kind, and gives a path or nothing.
  Outcome Judge(const Trace& trace, const Step& step,
                absl::FunctionRef<std::string()> save_evidence);

  // What Judge() would make of the step so far. Changes nothing.
  Diagnosis Foresee(const Trace& trace, bool scaled) const;

  bool has_judged() const { return has_judged_; }

  // For the end of the watch: reports the places that have recovered.
  Outcome Settle(const Step& step);

 private:
  struct Place {
    std::string name;
    Subject subject;
    std::array<TagHealth, 3> health;           // By Harm. The first has the magnitudes too.
    std::map<std::string, unsigned> familiar;  // Kinds, by op and source.
  };

  void Report(const Sighting& sighting, Harm harm, const Step& step, Outcome& outcome);
  // The places that were not reported as bad in this step.
  void NoteTheRest(const Trace& trace, std::span<const uint8_t> reported, const Step& step,
                   Outcome& outcome);
  void NoteFinite(uint32_t site, Harm harm, double magnitude, const Step& step, Outcome& outcome);
  void FollowScaler(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                    absl::FunctionRef<std::string()> save_evidence, Outcome& outcome);
  std::vector<Growth> LeadUp(const Trace& trace, int64_t step) const;
  std::vector<Magnitudes> Chart(const Trace& trace, const Diagnosis& diagnosis, const Step& step);
  std::vector<Magnitudes> WithPlaces(std::vector<Magnitudes> rows);
  static TaggedFinding Recovery(const Place& place, Harm harm, Finding finding, const Step& step);

  std::vector<Place> places_;
  std::map<std::pair<std::string, Subject>, uint32_t> sites_;
  std::array<bool, 2> evidence_saved_{};  // For damage, and for what was contained.
  bool state_is_bad_ = false;
  bool has_judged_ = false;

  HeatMap heat_map_;
  size_t places_named_ = 0;
  uint64_t rows_ = 0;

  std::optional<double> scale_;
  int skips_ = 0;
  std::optional<TaggedFinding> first_skip_;
};

}  // namespace summaryd
