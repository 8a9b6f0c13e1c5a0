#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/findings/skip_gate.h"
#include "runtime/findings/tracker.h"
#include "runtime/spool/preemption.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/attempts.h"

namespace summaryd {

// Keeps one writer's tags, and makes findings of the values that are logged under them.
// Not thread-safe.
class TagChecker {
 public:
  struct Tag {
    // Whether a finite value needs nothing more than TrackFinite().
    bool is_healthy() const { return health.occurrences == 0 && !harmless; }

    TagHealth health;
    std::unique_ptr<TagHealth> harmless;  // For masks and skipped steps, while there are any.
    int64_t last_step = 0;
    spool::StepCounter steps;
    double held_unix_seconds = 0;  // When the skip gate last held one of its values.
    bool logged_without_step = false;
  };
  using OnFinding = std::function<void(const Point& point, const Finding& finding)>;

  // `attempts` outlives the checker.
  TagChecker(Attempts& attempts, OnFinding on_finding)
      : attempts_(&attempts), start_(attempts), on_finding_(std::move(on_finding)) {}

  // Null for a new tag. A pointer is valid until the next FindOrAdd().
  Tag* Find(std::string_view name) {
    const auto known = tags_.find(absl::string_view(name.data(), name.size()));
    return known == tags_.end() ? nullptr : &known->second;
  }
  // Notes that the tag is logged at `step`. Fails for an invalid name.
  absl::StatusOr<Tag*> FindOrAdd(std::string_view name, int64_t step);
  // All tags beyond the limit share one entry, so that they can still raise an alert.
  bool IsOverLimit(const Tag& tag) const { return &tag == &over_limit_; }

  // The time in `point` is when the value was computed.
  void Check(Tag& tag, const Point& point, const Reading& reading);
  // For a tensor whose only bad values are -Inf, as an attention mask's are.
  void CheckMask(Tag& tag, const Point& point, Reading reading);

  // While a loss scaler is watched, bad values are held until their step's outcome is known.
  void WatchScaler(bool watching);
  void OnStepEnd(int64_t step, double unix_seconds, bool skipped);
  // Reports the held values that were logged before that time.
  void ReleaseHeld(double before_unix_seconds, bool skipped);
  // For a forked child, whose parent reports them.
  void ForgetHeld() { gate_ = {}; }

  // For the end of the stream: reports the tags that have recovered.
  void ReportRecoveries(int64_t step);

  // Adds each tag's last step to the run's attempts, unless this writer's attempt is over.
  void ShareLastSteps() const;
  uint32_t attempt() const { return attempts_->current; }

 private:
  void TrackAs(Harm harm, Tag& tag, const Point& point, const Reading& reading);
  void Release(const SkipGate::Held& held, bool skipped);

  Attempts* attempts_;
  StartingPoint start_;
  uint32_t own_attempt_ = 0;  // The one in which this writer last added a tag.
  OnFinding on_finding_;
  absl::flat_hash_map<std::string, Tag> tags_;
  Tag over_limit_;
  SkipGate gate_;
};

}  // namespace summaryd
