#include "runtime/findings/skip_gate.h"

namespace summaryd {
namespace {

constexpr size_t kMaxHeld = 10'000;

}  // namespace

void SkipGate::Hold(Held held, Release release) {
  if (held_.size() >= kMaxHeld) Drain(held.unix_seconds, /*skipped=*/false, release);
  if (last_skipped_ && held.step == last_step_) return release(held, /*skipped=*/true);
  held_.push_back(std::move(held));
}

void SkipGate::OnStep(int64_t step, double ended_unix_seconds, bool skipped, Release release) {
  Drain(ended_unix_seconds, skipped, release);
  last_step_ = step;
  last_skipped_ = skipped;
}

void SkipGate::Drain(double before_unix_seconds, bool skipped, Release release) {
  while (!held_.empty() && held_.front().unix_seconds <= before_unix_seconds) {
    const Held held = std::move(held_.front());
    held_.pop_front();
    release(held, skipped || FollowsASkip(held.step));
  }
}

}  // namespace summaryd
