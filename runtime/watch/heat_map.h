#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/checksum.h"
#include "runtime/findings/finding.h"
#include "runtime/watch/diagnosis.h"

namespace summaryd {

// Returns the worse of two values as in Magnitudes: NaN, then Inf, then the larger one.
float Worse(float a, float b);

// Decides which of a watch's steps get a row of the heat map to themselves. The others are merged,
// more of them as the run goes on, but the steps around an onset of trouble never are.
class HeatMap {
 public:
  // Takes the watch's sites, in the order of their numbers.
  void AddPlace(const std::string& name, Subject subject) { places_.emplace_back(name, subject); }
  // A step's value for each place, as in Magnitudes.
  std::vector<float> ValuesOf(const Trace& trace, const Diagnosis& diagnosis) const;
  // Takes a step's values. Returns the rows to store.
  std::vector<Magnitudes> Add(int64_t step, double unix_seconds, std::vector<float> values,
                              bool harmed);
  // Returns the row that is still being merged, if there is one.
  std::vector<Magnitudes> Finish();

 private:
  Magnitudes TakeMerged();
  std::vector<Magnitudes> WithPlaces(std::vector<Magnitudes> rows);

  std::vector<std::pair<std::string, Subject>> places_;
  size_t places_stored_ = 0;
  uint64_t rows_ = 0;

  uint64_t watch_id_ = RandomId();
  uint64_t steps_ = 0;
  uint64_t single_through_ = 0;
  int onsets_ = 0;
  bool was_harmed_ = false;

  std::deque<Magnitudes> recent_;  // Steps that had no row to themselves.
  std::optional<Magnitudes> merged_;
  uint64_t merged_steps_ = 0;
  double stored_unix_seconds_ = 0;
};

}  // namespace summaryd
