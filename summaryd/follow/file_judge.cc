#include "summaryd/follow/file_judge.h"

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/text.h"
#include "runtime/wire/encode.h"
#include "summaryd/ingest/record_checks.h"

namespace summaryd {
namespace {

// Each offset has a range of sequence numbers: the lower half for an end there, and the upper for
// the values of the event that starts there.
constexpr uint64_t kHalfRange = uint64_t{1} << 19U;
static_assert(kMaxTagsPerRun + 1 < kHalfRange);

uint64_t SequenceAt(uint64_t offset, uint64_t index) {
  return (offset * 2 * kHalfRange) + std::min(index, (2 * kHalfRange) - 1);
}

v1::Record ToRecord(const Point& point, const Finding& finding, uint64_t sequence) {
  v1::Record record;
  record.ParseFromString(EncodeFinding(point, finding));
  record.set_sequence(sequence);
  return record;
}

v1::Record ToRecord(const Event& event, const EventValue& value, uint64_t sequence) {
  v1::Record record;
  record.set_tag(RepairUtf8(value.tag, kMaxTagBytes));
  record.set_step(event.step);
  record.set_wall_time_unix_seconds(event.wall_time_unix_seconds);
  record.set_sequence(sequence);
  if (value.reading.scalar) {
    record.set_scalar(value.reading.value);
  } else {
    record.mutable_histogram()->set_min(value.min);
    record.mutable_histogram()->set_max(value.max);
    record.mutable_histogram()->set_num(static_cast<double>(value.reading.counts.size));
  }
  return record;
}

// One of summaryd's own that says what went wrong.
bool ParseFact(std::string_view bytes, v1::Record& fact) {
  return fact.ParseFromString(std::string(bytes)) &&
         (fact.has_finding() || fact.exit().kind() != v1::Exit::KIND_NORMAL) &&
         PrepareKind(fact, bytes.size()).ok();
}

}  // namespace

FileJudge::FileJudge(const v1::AttachPosition& position) : has_findings_(position.has_findings()) {
  for (const v1::AttachPosition::Tag& saved : position.tags()) {
    Tag& tag = tags_[saved.hash()];
    tag.unchecked = saved.unchecked();
    tag.name = saved.name();
    if (saved.has_last())
      tracker_.NoteFinite(tag.health, saved.last().step(), saved.last().value(),
                          position.last_unix_seconds());
    tag.health.occurrences = saved.occurrences();
    tag.health.kinds_seen = static_cast<uint8_t>(saved.kinds());
    tag.health.last_bad_unix_seconds = saved.bad_unix_seconds();
  }
}

void FileJudge::Save(v1::AttachPosition& position) const {
  position.set_has_findings(has_findings_);
  position.clear_tags();
  for (const auto& [hash, tag] : tags_) {
    v1::AttachPosition::Tag& saved = *position.add_tags();
    saved.set_hash(hash);
    saved.set_unchecked(tag.unchecked);
    if (const std::vector<Sample> recent = RecentValues(tag.health); !recent.empty()) {
      saved.mutable_last()->set_step(recent.back().step);
      saved.mutable_last()->set_value(recent.back().value);
    }
    if (tag.health.occurrences == 0) continue;
    saved.set_name(tag.name);
    saved.set_occurrences(tag.health.occurrences);
    saved.set_kinds(tag.health.kinds_seen);
    saved.set_bad_unix_seconds(tag.health.last_bad_unix_seconds);
  }
}

void FileJudge::Observe(const Event& event, uint64_t offset, std::vector<v1::Record>& facts,
                        std::vector<v1::Record>* values) {
  has_findings_ |= !event.stream.empty();
  if (!event.fact.empty()) {
    if (v1::Record fact; ParseFact(event.fact, fact)) {
      fact.set_sequence(SequenceAt(offset, kHalfRange));
      facts.push_back(std::move(fact));
    }
  }
  for (size_t i = 0; i < event.values.size(); ++i) {
    const EventValue& value = event.values[i];
    const uint64_t hash = StableHash(value.tag);
    Tag& tag = tags_[tags_.size() < kMaxTagsPerRun || tags_.contains(hash) ? hash : 0];
    if (value.plugin) tag.unchecked = !IsCheckedPlugin(*value.plugin);
    if ((value.is_tensor && tag.unchecked) || value.reading.counts.size == 0) continue;
    if (values != nullptr && value.reading.counts.nonfinite() == 0)
      values->push_back(ToRecord(event, value, offset + i + 1));
    if (has_findings_) continue;
    if (const std::optional<Finding> finding =
            tracker_.Observe(tag.health, value.reading, event.step, event.wall_time_unix_seconds)) {
      tag.name = RepairUtf8(value.tag, kMaxTagBytes);
      facts.push_back(ToRecord({.tag = tag.name,
                                .step = event.step,
                                .wall_time_unix_seconds = event.wall_time_unix_seconds},
                               *finding, SequenceAt(offset, kHalfRange + i)));
    }
  }
}

std::vector<v1::Record> FileJudge::End(const v1::AttachPosition& position) {
  std::vector<v1::Record> facts;
  Point point = {
      .tag = "", .step = position.step(), .wall_time_unix_seconds = position.last_unix_seconds()};
  for (auto& [hash, tag] : tags_) {
    const std::optional<Finding> finding = FindingTracker::Settle(tag.health);
    point.tag = tag.name;
    if (finding)
      facts.push_back(
          ToRecord(point, *finding, SequenceAt(position.offset_bytes(), facts.size() + 1)));
  }
  v1::Record& exit = facts.emplace_back();
  exit.mutable_exit();
  exit.set_step(point.step);
  exit.set_wall_time_unix_seconds(point.wall_time_unix_seconds);
  exit.set_sequence(SequenceAt(position.offset_bytes(), kHalfRange - 1));
  return facts;
}

}  // namespace summaryd
