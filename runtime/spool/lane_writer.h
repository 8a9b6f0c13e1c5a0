#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/base/clock.h"
#include "runtime/spool/format.h"
#include "runtime/spool/job_dir.h"
#include "runtime/spool/shared_memory.h"

namespace summaryd::spool {

// The order in which a filling spool refuses records.
enum class Weight : uint8_t {
  kBulky,   // Histograms, images and text: past 3/4 of the job's allowance.
  kSmall,   // Scalars: past 15/16.
  kUrgent,  // Findings: only when all is used.
};

// For the Shipper, once a writer fills segments of the largest size. It makes the file of the job's
// next one, because getting fresh pages takes most of the time of logging an image.
void PrepareSpareSegment(const JobDir& job, size_t current_segment_bytes);

// Appends records to one lane of a stream. Not thread-safe.
class LaneWriter {
 public:
  // What the lanes of a stream share. It outlives them.
  struct Stream {
    JobDir* job = nullptr;
    StreamControl* control = nullptr;
    uint64_t id = 0;
    std::string path;
    std::string preamble;
  };

  LaneWriter(const Stream& stream, Lane lane) : stream_(&stream), lane_(lane) {}

  // Makes room now, so that the next records fit even if the disk fills first.
  absl::Status Reserve(Weight weight) { return StartSegment(0, weight); }

  // Makes room for a record of that size. If there is none, refusal() says why.
  bool MakeRoomFor(size_t record_bytes, Weight weight) {
    return MakeRoom(FrameBytes(record_bytes) + kGapFrameBytes, weight);
  }

  // Whether the daemon has yet to sync some of the lane, which will then free room.
  bool HasUnsynced() const { return stream_->control->synced[lane_].Load() < accounted_; }

  // If the current segment's file was deleted, as a tmp cleaner does to an idle one, writes it
  // again from memory and goes on in a new segment.
  void RestoreIfDeleted();

  // On success the record outlives this process. Otherwise it is dropped: its sequence number is
  // spent and becomes part of a gap, and refusal() says why. Never blocks on the Shipper.
  bool Append(std::string_view record, Weight weight) {
    const size_t bytes = FrameBytes(record.size());
    if (weight == Weight::kBulky || sequence_ != accounted_ || bytes > Room()) [[unlikely]] {
      return AppendSlowly(record, weight);
    }
    Commit(record);
    return true;
  }

  // The fast path for a small record. `encode` writes up to `max_bytes` at the address that it is
  // given, and returns the end. Returns false, with nothing done, if Append() is needed.
  template <typename Encode>
  bool TryAppendInPlace(size_t max_bytes, const Encode& encode) {
    if (sequence_ != accounted_ || FrameBytes(max_bytes) > Room()) [[unlikely]]
      return false;
    char* const frame = segment_.data() + offset_;
    const size_t bytes = encode(frame + kFrameHeaderBytes) - (frame + kFrameHeaderBytes);
    SealRecordFrame(frame, stream_->id, ++sequence_, bytes);
    Publish(FrameBytes(bytes));
    return true;
  }

  // Records the gap of the latest drops now, if there is room, and not with the next record.
  void FlushGap();

  const absl::Status& refusal() const { return refusal_; }

  // Lets go of the current segment.
  void Unmap();

 private:
  size_t Room() const { return segment_.size() - offset_; }

  void Commit(std::string_view record) {
    WriteRecordFrame(segment_.data() + offset_, stream_->id, ++sequence_, record);
    Publish(FrameBytes(record.size()));
  }

  void Publish(size_t frame_bytes) {
    offset_ += frame_bytes;
    accounted_ = sequence_;
    stream_->control->committed[lane_].Store(sequence_);
  }

  bool AppendSlowly(std::string_view record, Weight weight);
  std::string SegmentPath() const { return stream_->path + "/" + segment_name_; }
  bool CommitThroughFile(std::string_view record);
  bool MakeRoom(size_t bytes, Weight weight);
  bool MayExceedAllowance(Weight weight) const;
  absl::Status CheckAllowance(size_t more_bytes, uint64_t allowance, Weight weight) const;
  absl::Status StartSegment(size_t bytes, Weight weight);

  const Stream* stream_;
  Lane lane_;
  Mapping segment_;
  std::string segment_name_;
  size_t offset_ = 0;
  uint64_t segments_made_ = 0;
  uint64_t sequence_ = 0;   // The last sequence number that was used.
  uint64_t accounted_ = 0;  // The last sequence number that a frame covers.

  absl::Status refusal_;
  // After a refusal, small records are refused at once until this time, or until the spool's use
  // changes.
  Instant refuse_until_;
  int64_t used_at_refusal_ = 0;
};

}  // namespace summaryd::spool
