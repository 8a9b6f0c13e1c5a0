#include "runtime/spool/lane_reader.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace summaryd::spool {

absl::StatusOr<std::vector<SegmentName>> ListSegments(const std::string& stream_path, Lane lane) {
  const absl::StatusOr<std::vector<std::string>> names = ListDirectory(stream_path);
  std::vector<SegmentName> segments;
  if (absl::IsNotFound(names.status())) return segments;
  SUMMARYD_RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    if (const auto segment = SegmentName::Parse(lane, name)) segments.push_back(*segment);
  }
  return segments;
}

absl::StatusOr<std::optional<Entry>> LaneReader::Next(const LaneExtent& extent) {
  // Once the writer is gone, trust the frames alone, because the control block may be damaged.
  const uint64_t limit = extent.final ? kMaxSequence : extent.committed;
  while (last_ < limit && !exhausted_) {
    const std::optional<Frame> frame = ParseFrame(segment_.bytes(), offset_, stream_id_);
    if (!frame) {
      SUMMARYD_ASSIGN_OR_RETURN(const bool found, SeekFrame(limit));
      if (found) continue;
      exhausted_ = extent.final;
      break;
    }
    if (frame->first_sequence > last_ + 1) {
      return Missing(Entry::Kind::kDamaged, frame->first_sequence - 1);
    }
    offset_ = frame->end;
    if (frame->sequence <= last_) continue;
    if (!frame->record) return Missing(Entry::Kind::kDropped, frame->sequence);
    last_ = frame->sequence;
    return Entry{.kind = Entry::Kind::kRecord,
                 .first_sequence = last_,
                 .sequence = last_,
                 .record = *frame->record};
  }
  if (last_ < extent.committed) return Missing(Entry::Kind::kDamaged, extent.committed);
  if (extent.final && last_ < extent.dropped_through) {
    return Missing(Entry::Kind::kDropped, extent.dropped_through);
  }
  return std::nullopt;
}

absl::StatusOr<bool> LaneReader::SeekFrame(uint64_t limit) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::vector<SegmentName> segments, ListSegments(path_, lane_));
  auto next = std::ranges::upper_bound(segments, segment_index_, {}, &SegmentName::index);
  for (;; ++next) {
    // A segment beyond the limit may be only half made.
    const bool has_next = next != segments.end() && next->first_sequence <= limit;
    if (!has_next || next->first_sequence > last_ + 1) {
      if (const std::optional<Frame> frame = FindFrame(segment_.bytes(), offset_, stream_id_)) {
        offset_ = frame->begin;
        return true;
      }
    }
    if (!has_next) return false;
    absl::StatusOr<Mapping> segment = Mapping::Read(path_ + "/" + next->Format(lane_));
    if (absl::IsResourceExhausted(segment.status())) return segment.status();
    segment_ = segment.ok() ? *std::move(segment) : Mapping();
    segment_index_ = next->index;
    const std::optional<Preamble> preamble = ParsePreamble(segment_.bytes());
    offset_ = preamble ? preamble->end : 0;
    if (ParseFrame(segment_.bytes(), offset_, stream_id_)) return true;
  }
}

Entry LaneReader::Missing(Entry::Kind kind, uint64_t through) {
  return {.kind = kind,
          .first_sequence = std::exchange(last_, through) + 1,
          .sequence = through,
          .record = {}};
}

}  // namespace summaryd::spool
