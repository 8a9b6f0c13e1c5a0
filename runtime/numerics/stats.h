#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

namespace summaryd {

// The kinds of non-finite value, as bits.
inline constexpr unsigned kNan = 1;
inline constexpr unsigned kPosInf = 2;
inline constexpr unsigned kNegInf = 4;

// How many elements of a tensor are not finite.
struct Counts {
  uint64_t nan = 0;
  uint64_t pos_inf = 0;
  uint64_t neg_inf = 0;
  uint64_t size = 0;  // All elements.

  uint64_t nonfinite() const { return nan + pos_inf + neg_inf; }
  uint64_t finite() const { return size - nonfinite(); }
  unsigned kinds() const {
    return (nan > 0 ? kNan : 0) | (pos_inf > 0 ? kPosInf : 0) | (neg_inf > 0 ? kNegInf : 0);
  }
  bool operator==(const Counts&) const = default;
};

// "NaN and -Inf".
std::string DescribeKinds(const Counts& counts);
// "3 NaN and 1 -Inf of 4096".
std::string Describe(const Counts& counts);
// `"loss" is NaN in run "a" at step 7`, or `NaN in run "a" at step 7: "w" has 3 NaN of 4096`.
// An empty `run` is left out.
std::string DescribeBadValue(std::string_view tag, const Counts& counts, int64_t step,
                             std::string_view run = "");

inline Counts CountsOf(double value) {
  constexpr double kInf = std::numeric_limits<double>::infinity();
  return {.nan = std::isnan(value) ? 1U : 0U,
          .pos_inf = value == kInf ? 1U : 0U,
          .neg_inf = value == -kInf ? 1U : 0U,
          .size = 1};
}

// What one pass over a tensor learns. All but `counts` covers the finite elements alone; with
// none, min is +Inf and max is -Inf. The sums of huge doubles may overflow.
struct Stats {
  Counts counts;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  double sum_squares = 0;

  // The largest absolute value; 0 if none is finite.
  double magnitude() const { return min > max ? 0 : std::max(-min, max); }
};

}  // namespace summaryd
