#include "runtime/numerics/stats.h"

#include "absl/strings/str_format.h"

namespace summaryd {

std::string Describe(const Counts& counts) {
  return absl::StrFormat("%d NaN, %d +Inf, %d -Inf of %d", counts.nan, counts.pos_inf,
                         counts.neg_inf, counts.size);
}

}  // namespace summaryd
