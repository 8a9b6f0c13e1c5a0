// Which of a step's bad tensors matter, and which went first. docs/watch.md gives the reasoning.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/watch/trace.h"

namespace summaryd {

struct Diagnosis {
  Harm harm = Harm::kNone;  // The worst harm of the step.
  // Set if there is harm, or if a scaler skipped the step.
  std::optional<size_t> cause;
  bool skipped = false;
  std::vector<Harm> harms;  // One for each check.
};

// `familiar` gives the kinds that a check's site has held on steps that did no damage.
// With `scaled`, a loss scaler throws bad gradients away.
Diagnosis Diagnose(std::span<const Check> checks, bool scaled,
                   absl::FunctionRef<unsigned(const Check&)> familiar);

// Whether the value was there before the step's first op read it, and is of a weight or a buffer.
// Unless a check has seen it finite, it was bad when it was loaded or initialized.
bool WasBadFromStart(const Check& check);

}  // namespace summaryd
