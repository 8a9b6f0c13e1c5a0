#include "runtime/watch/skips.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr const char* kTag = "watch/skipped";
// Each report is an entry in the journal. So after the first ones, skips are reported together.
constexpr uint64_t kPromptReports = 100;
constexpr double kSecondsBetweenReports = 10;
// Skips among the last 100 updates.
constexpr size_t kHighShare = 25;
constexpr size_t kLowShare = 10;

TaggedFinding RecoveryFrom(TaggedFinding trouble, int64_t step, double unix_seconds) {
  trouble.step = step;
  trouble.unix_seconds = unix_seconds;
  trouble.finding.recovered = true;
  return trouble;
}

}  // namespace

void SkipStreak::SetCause(TaggedFinding cause) {
  if (stall_) {
    cause.step = stall_->step;
    cause.unix_seconds = stall_->unix_seconds;
  }
  cause.finding.occurrences = 1;
  cause.finding.harm = Harm::kStalled;
  stall_ = std::move(cause);
}

TaggedFinding* SkipStreak::Extend() {
  return stall_ && !has_stalled() && ++length_ == kMaxSkips ? &*stall_ : nullptr;
}

void SkipStreak::End(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out) {
  if (stall_ && has_stalled()) out.push_back(RecoveryFrom(*stall_, step, unix_seconds));
  stall_.reset();
  length_ = 0;
}

void ScalerSkips::Skipped(const EndedStep& step, const Check& cause, const std::string& name,
                          SaveEvidence save_evidence, std::vector<TaggedFinding>& out) {
  // The stall has the cause of the first skip, unless a replay finds a better one.
  if (!streak_.has_cause() || cause.blamed) {
    Finding finding;
    finding.counts = cause.counts;
    finding.attempt = step.attempt;
    finding.watched.emplace(cause.watched).made = true;
    streak_.SetCause({.tag = name,
                      .step = step.number,
                      .unix_seconds = step.unix_seconds,
                      .finding = std::move(finding)});
  }
  // Count skips by the scale, since several of the caller's steps may go into one update.
  const std::optional<double> before = std::exchange(scale_, step.scale);
  const bool has_backed_off = !before || step.scale < before || step.scale == 0;
  TaggedFinding* const stall = has_backed_off ? streak_.Extend() : nullptr;
  if (stall == nullptr) return;
  stall->finding.watched->replay = step.replay;
  stall->finding.watched->evidence = RepairUtf8(save_evidence());
  out.push_back(*stall);
}

void ScalerSkips::NotSkipped(const EndedStep& step, std::vector<TaggedFinding>& out) {
  scale_ = step.scale;
  if (step.updated) streak_.End(step.number, step.unix_seconds, out);
}

void SkipShare::Add(bool for_damage, bool for_spike) {
  (for_damage_ <<= 1).set(0, for_damage);
  (for_spikes_ <<= 1).set(0, for_spike);
  updates_ = std::min(updates_ + 1, kUpdates);
}

void SkipShare::Dropped(const Skips& skips, uint32_t attempt) {
  Add(skips.for_damage > 0, skips.for_damage == 0);
  attempt_ = attempt;
}

std::optional<TaggedFinding> SkipShare::Updated(int64_t step, double unix_seconds) {
  Add(/*for_damage=*/false, /*for_spike=*/false);
  const std::bitset<kUpdates> dropped = for_damage_ | for_spikes_;
  if (reported_) {
    if (dropped.count() > kLowShare) return std::nullopt;
    TaggedFinding recovery = RecoveryFrom(*std::move(reported_), step, unix_seconds);
    *this = {};  // The incident has counted the skips that are left.
    return recovery;
  }
  // A single streak that has ended is no share that stays high.
  const size_t streaks = (dropped & ~(dropped << 1)).count();
  if (dropped.count() < kHighShare || streaks < 2) return std::nullopt;
  Finding finding;
  finding.harm = Harm::kStalled;
  finding.without_scaler = true;
  finding.attempt = attempt_;
  finding.skips = {
      .for_damage = for_damage_.count(), .for_spikes = for_spikes_.count(), .of_updates = updates_};
  return reported_ = {.tag = kTag,
                      .step = step,
                      .unix_seconds = unix_seconds,
                      .finding = std::move(finding)};
}

void SkipShare::ForgetIfUnreported() {
  if (!reported_) *this = {};
}

void SkipCounter::Dropped(const Skips& skips, const TaggedFinding& cause,
                          std::vector<TaggedFinding>& out) {
  unreported_.step = cause.step;
  unreported_.unix_seconds = cause.unix_seconds;
  unreported_.finding.skips.for_damage += skips.for_damage;
  unreported_.finding.skips.for_spikes += skips.for_spikes;
  share_.Dropped(skips, cause.finding.attempt);
  if (!streak_.has_cause()) streak_.SetCause(cause);
  TaggedFinding* const stall = streak_.Extend();
  if (stall != nullptr || reports_ < kPromptReports ||
      std::abs(cause.unix_seconds - reported_unix_seconds_) >= kSecondsBetweenReports) {
    Report(out);
  }
  if (stall == nullptr) return;
  if (stall->tag.empty()) stall->tag = kTag;
  stall->finding.without_scaler = true;
  stall->unix_seconds = cause.unix_seconds;  // Its incident opens now, after that of the cause.
  out.emplace_back(*stall).finding.skips.for_damage = kMaxSkips;
}

void SkipCounter::Updated(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out) {
  if (streak_.has_stalled()) share_.ForgetIfUnreported();  // The stall has told of those skips.
  std::optional<TaggedFinding> share = share_.Updated(step, unix_seconds);
  if (share || streak_.has_stalled() ||
      unix_seconds - reported_unix_seconds_ >= kSecondsBetweenReports) {
    Report(out);
  }
  streak_.End(step, unix_seconds, out);
  if (share) out.push_back(*std::move(share));
}

void SkipCounter::Report(std::vector<TaggedFinding>& out) {
  if (unreported_.finding.skips.total() == 0) return;
  ++reports_;
  reported_unix_seconds_ = unreported_.unix_seconds;
  unreported_.tag = kTag;
  unreported_.finding.harm = Harm::kNone;
  out.push_back(std::exchange(unreported_, {}));
}

}  // namespace summaryd
