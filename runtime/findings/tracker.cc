#include "runtime/findings/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace summaryd {
namespace {

constexpr unsigned kNan = 1;
constexpr unsigned kPosInf = 2;
constexpr unsigned kNegInf = 4;
// Not a kind of value: the tag was bad in a way that "Inf from the start" does not excuse.
constexpr unsigned kUnexcused = 8;

}  // namespace

std::optional<Finding> FindingTracker::ObserveBad(TagHealth& tag, const Counts& counts, bool scalar,
                                                  double unix_seconds) {
  Finding finding = {.counts = counts, .occurrences = ++tag.occurrences};
  finding.inf_from_start =
      scalar && counts.nan == 0 && !tag.ever_finite && (tag.kinds_seen & kUnexcused) == 0;
  if (tag.occurrences == 1) {
    if (onsets_ > 0 && tag.onset_seen == onsets_ && tag.last_finite_step > tag.first_finite_step) {
      finding.finite_steps_since_onset = static_cast<uint64_t>(tag.last_finite_step) -
                                         static_cast<uint64_t>(tag.first_finite_step);
    }
    ++onsets_;
  }
  const unsigned kinds = (counts.nan > 0 ? kNan : 0) | (counts.pos_inf > 0 ? kPosInf : 0) |
                         (counts.neg_inf > 0 ? kNegInf : 0) |
                         (finding.inf_from_start ? 0 : kUnexcused);
  const bool new_kind = (kinds & ~unsigned{tag.kinds_seen}) != 0;
  tag.kinds_seen |= kinds;
  tag.finite_streak = 0;
  tag.last_bad_unix_seconds = unix_seconds;
  if (!new_kind && !std::has_single_bit(tag.occurrences)) return std::nullopt;
  return finding;
}

std::optional<Finding> FindingTracker::ObserveRespite(TagHealth& tag, double unix_seconds) {
  ++tag.finite_streak;
  const double hold_seconds = std::ldexp(kRecoverySeconds, tag.recoveries);
  if (unix_seconds - tag.last_bad_unix_seconds < hold_seconds) return std::nullopt;
  return Settle(tag);
}

std::optional<Finding> FindingTracker::Settle(TagHealth& tag) {
  if (tag.occurrences == 0 || tag.finite_streak < kRecoveryValues) return std::nullopt;
  const Finding finding = {.counts = {}, .occurrences = tag.occurrences, .recovered = true};
  tag.occurrences = 0;
  tag.kinds_seen = 0;
  ++tag.recoveries;
  return finding;
}

}  // namespace summaryd
