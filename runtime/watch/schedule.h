// Which steps get the checks that are too costly for every step. Steps are counted from 0.
#pragma once

#include <cstdint>
#include <optional>

namespace summaryd {

// Optimizer state is half of the data. So it is checked at this interval, and after an update that
// was risky or is not known to have been safe.
inline constexpr uint64_t kStateEvery = 50;

// `every` is the user's choice. With `may_thin_out`, layer checks are costly and a replay can stand
// in for them, so they become rare after the first steps, except around a spike.
inline bool ChecksLayers(uint64_t step, std::optional<uint64_t> every, bool may_thin_out,
                         bool is_spiking) {
  constexpr uint64_t kFirstSteps = 100;
  constexpr uint64_t kThenEvery = 20;
  const bool is_thinned = may_thin_out && step >= kFirstSteps && !is_spiking;
  return step % every.value_or(is_thinned ? kThenEvery : 1) == 0;
}

}  // namespace summaryd
