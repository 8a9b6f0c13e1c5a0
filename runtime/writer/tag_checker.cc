#include "runtime/writer/tag_checker.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/functional/bind_front.h"
#include "runtime/base/clock.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/status.h"

namespace summaryd {

absl::StatusOr<TagChecker::Tag*> TagChecker::FindOrAdd(std::string_view name, int64_t step) {
  Tag* tag = Find(name);
  if (tag == nullptr) {
    SUMMARYD_RETURN_IF_ERROR(CheckTag(name));
    if (tags_.size() >= kMaxTagsPerRun) return &over_limit_;
    start_.NoteFirstStep(StableHash(name), step, *attempts_);
    own_attempt_ = attempts_->current;
    tag = &tags_[std::string(name)];
  }
  tag->last_step = step;
  return tag;
}

void TagChecker::Check(Tag& tag, const Point& point, const Reading& reading) {
  if (reading.counts.size == 0) return;
  const bool bad = reading.counts.nonfinite() > 0;
  if (bad && gate_.Holds(point.tag)) {
    gate_.Hold({.tag = std::string(point.tag),
                .reading = reading,
                .step = point.step,
                .unix_seconds = point.wall_time_unix_seconds,
                .previous_unix_seconds =
                    std::max(std::exchange(tag.held_unix_seconds, point.wall_time_unix_seconds),
                             tag.health.last_finite.unix_seconds)},
               absl::bind_front(&TagChecker::Release, this));
    return;
  }
  TrackAs(Harm::kDamage, tag, point, reading);
  if (!bad && tag.harmless) TrackAs(Harm::kNone, tag, point, reading);
}

void TagChecker::CheckMask(Tag& tag, const Point& point, Reading reading) {
  TrackAs(Harm::kNone, tag, point, reading);
  reading.counts.neg_inf = 0;
  TrackAs(Harm::kDamage, tag, point, reading);
}

void TagChecker::TrackAs(Harm harm, Tag& tag, const Point& point, const Reading& reading) {
  if (harm == Harm::kNone && !tag.harmless) tag.harmless = std::make_unique<TagHealth>();
  std::optional<Finding> finding = Track(harm == Harm::kNone ? *tag.harmless : tag.health, reading,
                                         point.step, point.wall_time_unix_seconds, attempt());
  if (!finding) return;
  finding->harm = harm;
  on_finding_(point, *finding);
  if (harm == Harm::kNone && finding->recovered) tag.harmless.reset();
}

void TagChecker::WatchScaler(bool watching) {
  gate_.Watch(watching);
  if (!gate_.active()) ReleaseHeld(HUGE_VAL, /*skipped=*/false);
}

void TagChecker::OnStepEnd(int64_t step, double unix_seconds, bool skipped) {
  gate_.OnStep(step, unix_seconds, skipped, absl::bind_front(&TagChecker::Release, this));
}

void TagChecker::ReleaseHeld(double before_unix_seconds, bool skipped) {
  gate_.Drain(before_unix_seconds, skipped, absl::bind_front(&TagChecker::Release, this));
}

void TagChecker::Release(const SkipGate::Held& held, bool skipped) {
  Tag* const tag = Find(held.tag);
  TrackAs(skipped ? Harm::kNone : Harm::kDamage, tag != nullptr ? *tag : over_limit_,
          {.tag = held.tag, .step = held.step, .wall_time_unix_seconds = held.unix_seconds},
          held.reading);
}

void TagChecker::ReportRecoveries(int64_t step) {
  for (auto& [name, tag] : tags_) {
    for (TagHealth* health : {&tag.health, tag.harmless.get()}) {
      if (auto finding = health != nullptr ? RecoverIfFinite(*health) : std::nullopt) {
        finding->harm = health == &tag.health ? Harm::kDamage : Harm::kNone;
        on_finding_({.tag = name, .step = step, .wall_time_unix_seconds = UnixSeconds()}, *finding);
      }
    }
  }
}

void TagChecker::ShareLastSteps() const {
  if (own_attempt_ != attempts_->current) return;
  for (const auto& [name, tag] : tags_) {
    int64_t& last =
        attempts_->last_steps.try_emplace(StableHash(name), tag.last_step).first->second;
    last = std::max(last, tag.last_step);
  }
}

}  // namespace summaryd
