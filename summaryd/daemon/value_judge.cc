#include "summaryd/daemon/value_judge.h"

#include <algorithm>
#include <map>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/text.h"

#include "summaryd/events/event_reader.h"

namespace summaryd {
namespace {

v1::Record ToRecord(const Point& point, const Finding& finding) {
  v1::Record record;
  record.ParseFromString(EncodeFinding(point, finding));
  return record;
}

TagHealth Restore(const v1::AttachPosition::Tag& saved) {
  TagHealth health;
  for (const v1::Sample& sample : saved.before_last())
    TrackFinite(health, sample.step(), sample.value(), 0);
  if (saved.has_last()) TrackFinite(health, saved.last().step(), saved.last().value(), 0);
  health.last_finite = health.finite_step_before = {};
  if (saved.finite_orders_size() == 2 && saved.finite_unix_seconds_size() == 2) {
    health.last_finite = {.after_order = saved.finite_orders(0),
                          .unix_seconds = saved.finite_unix_seconds(0)};
    health.finite_step_before = {.after_order = saved.finite_orders(1),
                                 .unix_seconds = saved.finite_unix_seconds(1)};
  }
  health.recoveries = static_cast<uint8_t>(std::min<uint32_t>(saved.recoveries(), kMaxDoublings));
  health.began_with_inf = saved.began_with_inf();
  health.ended_streaks = saved.ended_streaks();
  health.longest_ended_streak = saved.longest_ended_streak();
  if (saved.has_first_step()) health.steps.first = saved.first_step();
  health.steps.last_bad = saved.bad_step();
  health.steps.highest = saved.highest_step();
  health.steps.restarts = saved.restarts();
  health.steps.last_bad_before_restart = saved.bad_step_before_restart();
  health.steps.has_restarted = saved.has_restarted();
  health.occurrences = saved.occurrences();
  health.kinds_seen = static_cast<uint8_t>(saved.kinds());
  health.last_bad_unix_seconds = saved.bad_unix_seconds();
  health.finite_streak = saved.finite_streak();
  for (const v1::Streak& streak : saved.streaks()) {
    health.streaks.push_back({.length = streak.length(),
                              .start_step = streak.start_step(),
                              .start_unix_seconds = streak.start_unix_seconds(),
                              .start_order = streak.start_order()});
  }
  return health;
}

void SaveHealth(const TagHealth& health, v1::AttachPosition::Tag& saved) {
  for (const Sample& sample : RecentValues(health)) {
    if (saved.has_last()) *saved.add_before_last() = saved.last();
    saved.mutable_last()->set_step(sample.step);
    saved.mutable_last()->set_value(sample.value);
  }
  for (const FiniteMoment& moment : {health.last_finite, health.finite_step_before}) {
    saved.add_finite_orders(moment.after_order);
    saved.add_finite_unix_seconds(moment.unix_seconds);
  }
  saved.set_recoveries(health.recoveries);
  saved.set_bad_unix_seconds(health.last_bad_unix_seconds);
  saved.set_began_with_inf(health.began_with_inf);
  saved.set_ended_streaks(health.ended_streaks);
  if (health.steps.first) saved.set_first_step(*health.steps.first);
  saved.set_restarts(health.steps.restarts);
  saved.set_bad_step_before_restart(health.steps.last_bad_before_restart);
  saved.set_has_restarted(health.steps.has_restarted);
  if (health.occurrences == 0) return;
  saved.set_longest_ended_streak(health.longest_ended_streak);
  saved.set_bad_step(health.steps.last_bad);
  saved.set_highest_step(health.steps.highest);
  saved.set_occurrences(health.occurrences);
  saved.set_kinds(health.kinds_seen);
  saved.set_finite_streak(health.finite_streak);
  for (const Streak& streak : health.streaks) {
    v1::Streak& copy = *saved.add_streaks();
    copy.set_length(streak.length);
    copy.set_start_step(streak.start_step);
    copy.set_start_unix_seconds(streak.start_unix_seconds);
    copy.set_start_order(streak.start_order);
  }
}

}  // namespace

ValueJudge::ValueJudge(const SavedTags& saved) {
  for (const v1::AttachPosition::Tag& tag : saved)
    tags_[tag.hash()] = {.health = Restore(tag), .unchecked = tag.unchecked(), .name = tag.name()};
}

ValueJudge::SavedTags ValueJudge::Save() const {
  SavedTags all;
  for (const auto& [hash, tag] : tags_) {
    v1::AttachPosition::Tag& saved = *all.Add();
    saved.set_hash(hash);
    saved.set_unchecked(tag.unchecked);
    if (tag.health.occurrences > 0) saved.set_name(tag.name);
    SaveHealth(tag.health, saved);
  }
  return all;
}

// All tags beyond the limit share one entry, so that they can still raise an alert.
ValueJudge::Tag& ValueJudge::TagNamed(std::string_view name) {
  const uint64_t hash = StableHash(name);
  return tags_[tags_.size() < kMaxTagsPerRun || tags_.contains(hash) ? hash : 0];
}

bool ValueJudge::ChecksTensorsOf(std::string_view tag, std::optional<std::string_view> plugin) {
  bool& unchecked = TagNamed(tag).unchecked;
  if (plugin) unchecked = !IsCheckedPlugin(*plugin);
  return !unchecked;
}

std::optional<v1::Record> ValueJudge::Observe(const Point& point, const Reading& reading) {
  Tag& tag = TagNamed(point.tag);
  const std::optional<Finding> finding =
      Track(tag.health, reading, point.step, point.wall_time_unix_seconds);
  if (!finding) return std::nullopt;
  tag.name = RepairUtf8(point.tag, kMaxTagBytes);
  return ToRecord(
      {.tag = tag.name, .step = point.step, .wall_time_unix_seconds = point.wall_time_unix_seconds},
      *finding);
}

std::vector<v1::Record> ValueJudge::Recoveries(int64_t step, double unix_seconds) {
  // In the same order each time, because `attach` numbers them, and may do so again after a kill.
  std::map<std::string, Finding> recovered;
  for (auto& [hash, tag] : tags_) {
    if (std::optional<Finding> finding = RecoverIfFinite(tag.health))
      recovered[tag.name] = *std::move(finding);
  }
  std::vector<v1::Record> records;
  records.reserve(recovered.size());
  for (const auto& [name, finding] : recovered)
    records.push_back(
        ToRecord({.tag = name, .step = step, .wall_time_unix_seconds = unix_seconds}, finding));
  return records;
}

}  // namespace summaryd
