#include "runtime/findings/skip_gate.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "runtime/base/names.h"

namespace summaryd {
namespace {

constexpr size_t kMaxHeld = 10'000;

bool NamesAGradient(std::string_view tag) {
  const std::string lower = absl::AsciiStrToLower(std::string(tag));
  return absl::StrContains(lower, "grad") || absl::StrContains(lower, "norm");
}

}  // namespace

bool SkipGate::Holds(std::string_view tag) const {
  return active() && (!IsLossTag(tag) || NamesAGradient(tag));
}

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
  return last_skip_unix_seconds_ > held.previous_unix_seconds && NamesAGradient(held.tag) &&
         !IsLossTag(held.tag);
}

void SkipGate::Drain(double before_unix_seconds, bool skipped, Release release) {
  while (!held_.empty() && held_.front().unix_seconds <= before_unix_seconds) {
    const Held held = std::move(held_.front());
    held_.pop_front();
    release(held, skipped || FollowsASkip(held.step) || AveragesASkip(held));
  }
}

}  // namespace summaryd
