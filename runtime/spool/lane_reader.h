#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/spool/format.h"
#include "runtime/spool/shared_memory.h"

namespace summaryd::spool {

// One record, or a range of sequence numbers that has none.
struct Entry {
  enum class Kind : uint8_t { kRecord, kDropped, kDamaged };

  Kind kind;
  uint64_t first_sequence;
  uint64_t sequence;
  std::string_view record;  // Valid until the reader's next call.
};

// How far a lane goes, as its control block said at one moment.
struct LaneExtent {
  uint64_t committed = 0;
  uint64_t dropped_through = 0;
  bool final = false;  // The writer is gone.
};

// A lane's segments, oldest first.
absl::StatusOr<std::vector<SegmentName>> ListSegments(const std::string& stream_path, Lane lane);

// Reads a lane in order. Its entries cover every sequence number once: whole records are recovered
// from around any damage, and what is missing is reported as a range. Not thread-safe.
class LaneReader {
 public:
  // Starts with the sequence number that follows `after`.
  LaneReader(std::string stream_path, uint64_t stream_id, Lane lane, uint64_t after)
      : path_(std::move(stream_path)), stream_id_(stream_id), lane_(lane), last_(after) {}

  // The next entry within `extent`, if there is one. An error is the system's, not the spool's,
  // such as a lack of descriptors: nothing is skipped, and the call can be repeated.
  absl::StatusOr<std::optional<Entry>> Next(const LaneExtent& extent);

  // The last sequence number that was returned.
  uint64_t last() const { return last_; }
  // Counts the segments that were opened.
  size_t segment_bytes() const { return segment_.size(); }
  uint64_t segment_index() const { return segment_index_; }

 private:
  // Moves to the next whole frame, or returns false if there is none yet.
  absl::StatusOr<bool> SeekFrame(uint64_t limit);
  Entry Missing(Entry::Kind kind, uint64_t through);

  std::string path_;
  uint64_t stream_id_;
  Lane lane_;
  uint64_t last_;
  uint64_t segment_index_ = 0;
  Mapping segment_;
  size_t offset_ = 0;
  bool exhausted_ = false;  // The writer is gone, and every frame was read.
};

}  // namespace summaryd::spool
