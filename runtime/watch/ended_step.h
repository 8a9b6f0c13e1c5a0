#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/findings/finding.h"

namespace summaryd {

// The sizes of one optimizer's update. Each is NaN where it is not known.
struct UpdateSizes {
  double loss = NAN;
  double gradient_norm = NAN;
};

// What is known of a step when it ends, besides its Trace.
struct EndedStep {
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
  std::vector<UpdateSizes> sizes;      // By optimizer.
  Skips dropped;                       // By the watch.
  std::vector<double> learning_rates;  // By optimizer. Empty if they are not known.
  std::optional<double> data_seconds;  // How long the step waited for data.
};

// Saves the step's batch, and returns the file's path or an empty string. It may add sites.
using SaveEvidence = absl::FunctionRef<std::string()>;

}  // namespace summaryd
