#include "runtime/findings/skip_gate.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace summaryd {
namespace {

constexpr size_t kMaxHeld = 10'000;

}  // namespace

void SkipGate::Hold(Held held, Release release) {
  if (held.reading.order == 0) held.reading.order = LoggingOrder::Next();
  if (held_.size() >= kMaxHeld) Drain(held.unix_seconds, /*skipped=*/false, release);
  if (last_skipped_ && held.step == last_step_) return release(held, /*skipped=*/true);
  held_.push_back(std::move(held));
}

void SkipGate::OnStep(int64_t step, double ended_unix_seconds, bool skipped, Release release) {
  Drain(ended_unix_seconds, skipped, release);
  last_step_ = step;
  last_skipped_ = skipped;
  if (skipped) last_skip_unix_seconds_ = ended_unix_seconds;
}

// A skipped step spoils only what is computed from gradients, so other tags are never excused.
bool SkipGate::AveragesASkip(const Held& held) const {
  const std::string tag = absl::AsciiStrToLower(held.tag);
  return last_skip_unix_seconds_ > held.previous_unix_seconds &&
         (absl::StrContains(tag, "grad") || absl::StrContains(tag, "norm")) &&
         !absl::StrContains(tag, "loss");
}

void SkipGate::Drain(double before_unix_seconds, bool skipped, Release release) {
  while (!held_.empty() && held_.front().unix_seconds <= before_unix_seconds) {
    const Held held = std::move(held_.front());
    held_.pop_front();
    release(held, skipped || FollowsASkip(held.step) || AveragesASkip(held));
  }
}

}  // namespace summaryd
