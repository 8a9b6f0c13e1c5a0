// What a framework's hooks saw of one training step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// The check of a tensor that was not finite.
struct Check {
  uint32_t site = 0;   // From Watcher::AddSite().
  uint64_t order = 0;  // The check's place in LoggingOrder.
  // For a module's output: the place in LoggingOrder at which the module was called.
  uint64_t call_order = 0;
  Counts counts;
  double magnitude = 0;  // The largest among its finite values.
  unsigned given = 0;    // The kinds of non-finite value that the module or the op was given.
  // The kinds that its site held when the watch began, or that the tensor was filled with.
  unsigned from_start = 0;
  bool at_start = false;    // It was checked when the watch began.
  bool evaluating = false;  // The model was being evaluated, not trained.
  bool blamed = false;      // Following the step's ops has shown that this is the cause.
  bool fatal = false;       // The job crashed on it.
  Watched watched;
};

struct Trace {
  void NoteFinite(uint32_t site, double magnitude) {
    if (site >= magnitudes.size()) magnitudes.resize(site + 1, -1);
    magnitudes[site] = std::max(magnitudes[site], magnitude);
  }

  void NoteSquares(uint32_t site, double sum) {
    if (site >= squares.size()) squares.resize(site + 1, -1);
    squares[site] = sum;
  }

  std::vector<double> magnitudes;  // By site. Negative where no finite tensor was seen.
  std::vector<double> squares;     // By site, the latest sum of squares. Negative if there is none.
  std::vector<Check> checks;       // In execution order.
};

}  // namespace summaryd
