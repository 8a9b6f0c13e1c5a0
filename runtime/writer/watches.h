#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/findings/finding.h"
#include "runtime/writer/attempts.h"

namespace summaryd {

// What a writer and its sub-runs know of the writer's watches. While a watch is open, a finding
// waits for the end of the watch's step, so that it reaches the daemon together with its cause.
// Not thread-safe.
class Watches {
 public:
  void Open(const Attempts& attempts) {
    ++open_;
    last_step_.reset();
    start_ = StartingPoint(attempts);
  }
  void Close() { open_ = std::max(open_ - 1, 0); }  // A forked child's count starts at 0.
  bool any_open() const { return open_ > 0; }

  // Returns the attempt that a watch's step belongs to.
  uint32_t AttemptOfStep(int64_t step, bool is_first_step, Attempts& attempts) const {
    if (is_first_step) start_.NoteFirstStep(kWatchSteps, step, attempts);
    attempts.last_steps[kWatchSteps] = step;
    return attempts.current;
  }
  void NoteStepEnd(int64_t step) { last_step_ = step; }

  // Whether a finding of that step has to wait. A value that is logged for a step which has just
  // ended does not, since its cause has been reported.
  bool Hold(const Finding& finding, int64_t step) {
    const bool must_wait = any_open() && !finding.recovered && finding.harm != Harm::kNone &&
                           (finding.watched || step != last_step_);
    is_holding_ |= must_wait;
    return must_wait;
  }
  bool is_holding() const { return is_holding_; }
  // Returns whether any finding was waiting.
  bool Release() { return std::exchange(is_holding_, false); }

  // The tags of the script's own scalars, which a watch need not log again.
  void NoteScalarTag(std::string_view tag) {
    if (scalar_tags_.size() < kMaxScalarTags) scalar_tags_.emplace_back(tag);
  }
  const std::vector<std::string>& scalar_tags() const { return scalar_tags_; }

 private:
  static constexpr size_t kMaxScalarTags = 2000;

  std::vector<std::string> scalar_tags_;
  int open_ = 0;
  bool is_holding_ = false;
  std::optional<int64_t> last_step_;
  StartingPoint start_;  // Of the latest watch.
};

}  // namespace summaryd
