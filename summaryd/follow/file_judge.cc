#include "summaryd/follow/file_judge.h"

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/text.h"
#include "runtime/wire/encode.h"
#include "summaryd/daemon/record_checks.h"

namespace summaryd {
namespace {

// Each offset has a range of sequence numbers: the lower half for an end there, and the upper for
// the values of the event that starts there.
constexpr uint64_t kHalfRange = uint64_t{1} << 19U;
static_assert(kMaxTagsPerRun + 1 < kHalfRange);

uint64_t SequenceAt(uint64_t offset, uint64_t index) {
  return (offset * 2 * kHalfRange) + std::min(index, (2 * kHalfRange) - 1);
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

// Parses a record that summaryd stored in the file, if it is a finding or a failure.
bool ParseFact(std::string_view bytes, v1::Record& fact) {
  return fact.ParseFromString(std::string(bytes)) &&
         (fact.has_finding() || fact.exit().kind() != v1::Exit::KIND_NORMAL ||
          fact.exit().notice_signal() != 0) &&
         PrepareKind(fact, bytes.size()).ok();
}

}  // namespace

FileJudge::FileJudge(const v1::AttachPosition& position)
    : values_(position.tags()), has_findings_(position.has_findings()) {}

void FileJudge::Save(v1::AttachPosition& position) const {
  position.set_has_findings(has_findings_);
  *position.mutable_tags() = values_.Save();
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
  size_t numbered = 0;
  for (const EventValue& value : event.values) {
    // Stored positions count only numbers and tensors.
    if (value.reading.counts.size == 0 && !value.is_tensor()) continue;
    const size_t i = numbered++;
    if ((value.is_tensor() && !values_.ChecksTensorsOf(value.tag, value.plugin)) ||
        value.reading.counts.size == 0)
      continue;
    if (values != nullptr && value.reading.counts.nonfinite() == 0)
      values->push_back(ToRecord(event, value, offset + i + 1));
    if (has_findings_) continue;
    const Point point = {.tag = value.tag,
                         .step = event.step,
                         .wall_time_unix_seconds = event.wall_time_unix_seconds};
    if (std::optional<v1::Record> finding = values_.Observe(point, value.reading)) {
      facts.emplace_back(*std::move(finding)).set_sequence(SequenceAt(offset, kHalfRange + i));
    }
  }
}

std::vector<v1::Record> FileJudge::End(const v1::AttachPosition& position) {
  std::vector<v1::Record> facts = values_.Recoveries(position.step(), position.last_unix_seconds());
  for (size_t i = 0; i < facts.size(); ++i)
    facts[i].set_sequence(SequenceAt(position.offset_bytes(), i + 1));
  v1::Record& exit = facts.emplace_back();
  exit.mutable_exit()->set_cut_short(true);
  exit.set_step(position.step());
  exit.set_wall_time_unix_seconds(position.last_unix_seconds());
  exit.set_sequence(SequenceAt(position.offset_bytes(), kHalfRange - 1));
  return facts;
}

}  // namespace summaryd
