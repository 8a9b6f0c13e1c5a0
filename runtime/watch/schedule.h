// Which steps get the checks that are too costly for every step. Steps are counted from 0.
#pragma once

#include <cstdint>
#include <optional>

namespace summaryd {

// Optimizer state is half of the data. So it is checked at this interval, and after an update that
// was risky or is not known to have been safe.
inline constexpr uint64_t kStateEvery = 50;

// Where layer checks are costly and a replay can stand in for them, only these steps all get them.
inline constexpr uint64_t kFirstSteps = 100;

// `every` is the user's choice. Without one, layers are checked at each step. From the step
// `rare_from` on they are checked at every 20th, except around a spike.
inline bool ChecksLayers(uint64_t step, std::optional<uint64_t> every,
                         std::optional<uint64_t> rare_from, bool is_spiking) {
  const bool is_rare = rare_from && step >= *rare_from && !is_spiking;
  return step % every.value_or(is_rare ? 20 : 1) == 0;
}

}  // namespace summaryd
