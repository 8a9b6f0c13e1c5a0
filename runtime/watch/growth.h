// Chooses the tensors whose growth an incident shows.
#pragma once

#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// Each takes the recent magnitudes of every site, and returns a few of them.

// The tensors that have grown tenfold, by subject.
std::vector<Growth> LeadUpToHarm(std::vector<Growth> histories);
// The parameters' gradients that have grown the most, with the most grown first.
std::vector<Growth> LeadUpToSpike(std::vector<Growth> histories);

}  // namespace summaryd
