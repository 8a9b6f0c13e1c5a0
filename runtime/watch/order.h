// The order of a step's bad checks, and how many of them a step keeps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// Traced code cannot ask for an order, so each step reserves this many for its traced checks.
inline constexpr uint64_t kOrdersPerStep = uint64_t{1} << 20U;

// When a check was made, as far as the framework can tell.
struct Moment {
  uint64_t order = 0;     // Its place in LoggingOrder. 0 in traced code, where the position counts.
  uint64_t position = 0;  // How many checks came before it in the step.
  Phase phase = Phase::kSummary;
  bool at_start = false;  // It was made when the watch began.
  bool blamed = false;    // It names the cause, and so goes before the checks of the same order.
  bool is_last = false;   // It is of what the step leaves behind, wherever it was traced.
  bool is_late = false;   // It is of a loss that may have been handed over after the update.

  // `first_order` is the first of the orders that the step reserved.
  uint64_t OrderIn(uint64_t first_order) const {
    return order != 0 ? order : first_order + (position % kOrdersPerStep);
  }
};

struct Placed {
  size_t index = 0;  // Among the moments that were given.
  uint64_t order = 0;
};

// Returns the checks in the order in which their tensors were computed. The orders never fall.
std::vector<Placed> InExecutionOrder(std::span<const Moment> moments, uint64_t first_order);

// The most bad checks that a step may hold and still take one of this kind. The limits keep a loop
// that never ends its step from growing, and leave room for damage after many harmless values.
size_t MaxBadChecks(Phase phase, bool evaluating);

}  // namespace summaryd
