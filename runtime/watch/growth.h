// Chooses the tensors whose growth an incident shows.
#pragma once

#include <optional>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

// Each takes the recent magnitudes of every site, and returns a few of them.

// The tensors that have grown tenfold, by subject.
std::vector<Growth> LeadUpToHarm(std::vector<Growth> histories);
// The parameters' gradients that have grown the most, with the most grown first.
std::vector<Growth> LeadUpToSpike(std::vector<Growth> histories);

// What a site's magnitude was at the first step that saw it, and in the steps before a bad one.
struct Past {
  Sample first;
  Growth growth;
};
// Returns the weight, output or loss whose growth shows that training diverged, if there is one.
std::optional<Growth> Divergence(const std::vector<Past>& pasts);

}  // namespace summaryd
