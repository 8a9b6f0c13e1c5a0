#pragma once

#include <cstdint>
#include <optional>

#include "runtime/numerics/stats.h"

namespace summaryd {

// A fact about one tag; summaryd.v1.Finding describes the fields.
struct Finding {
  Counts counts;
  uint64_t occurrences = 0;
  bool inf_from_start = false;
  bool recovered = false;
  uint64_t finite_steps_since_onset = 0;
};

// What a FindingTracker remembers of one tag. The caller keeps it beside its own data on that
// tag, so that a logging call needs one look-up.
struct TagHealth {
  uint64_t occurrences = 0;  // Bad values since the tag was last healthy.
  uint64_t finite_streak = 0;
  uint64_t onset_seen = 0;        // The tracker's count of onsets at this tag's last finite value.
  int64_t first_finite_step = 0;  // Since that onset.
  int64_t last_finite_step = 0;
  double last_bad_unix_seconds = 0;
  uint8_t kinds_seen = 0;  // A bit for each of NaN, +Inf and -Inf.
  uint8_t recoveries = 0;
  bool ever_finite = false;
};

// Decides which of a writer's values are worth a finding, so that ten thousand NaN steps make a
// handful. Not thread-safe.
class FindingTracker {
 public:
  // A tag is healthy again after this many finite values in a row, over at least this long. The
  // time doubles with each recovery, so that a flapping tag does not keep opening incidents.
  static constexpr uint64_t kRecoveryValues = 10;
  static constexpr double kRecoverySeconds = 30;

  std::optional<Finding> Observe(TagHealth& tag, const Counts& counts, bool scalar, int64_t step,
                                 double unix_seconds) {
    if (counts.nonfinite() > 0) return ObserveBad(tag, counts, scalar, unix_seconds);
    tag.ever_finite = true;
    if (tag.onset_seen != onsets_) {
      tag.onset_seen = onsets_;
      tag.first_finite_step = step;
    }
    tag.last_finite_step = step;
    if (tag.occurrences == 0) return std::nullopt;
    return ObserveRespite(tag, unix_seconds);
  }

  // For the end of a stream, when no more time will pass: the recovery of a tag that has enough
  // finite values behind it.
  static std::optional<Finding> Settle(TagHealth& tag);

 private:
  std::optional<Finding> ObserveBad(TagHealth& tag, const Counts& counts, bool scalar,
                                    double unix_seconds);
  static std::optional<Finding> ObserveRespite(TagHealth& tag, double unix_seconds);

  uint64_t onsets_ = 0;  // How often a healthy tag has gone bad.
};

}  // namespace summaryd
