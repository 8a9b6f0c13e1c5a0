#include "runtime/spool/lane_writer.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "runtime/base/limits.h"
#include "runtime/base/status.h"

namespace summaryd::spool {
namespace {

// Segments double in size, so that an idle stream is cheap and a busy one rarely makes a file.
constexpr size_t kFirstSegmentBytes = 32 * kKiB;
constexpr size_t kMaxSegmentBytes = 4 * kMiB;
constexpr size_t kPageBytes = 4 * kKiB;
constexpr size_t kLargeRecordBytes = 64 * kKiB;

// Fills a new segment by write(), because the pages that it makes map at half the cost of fresh
// ones. A failure only costs that speed.
void WarmUp(const std::string& path, size_t size) {
  static std::array<char, 64 * kKiB> zeros;
  const absl::StatusOr<Fd> file = OpenRegularFile(path, O_WRONLY);
  const std::vector<iovec> parts(size / zeros.size(),
                                 {.iov_base = zeros.data(), .iov_len = zeros.size()});
  if (file.ok())
    std::ignore = pwritev(file->get(), parts.data(), static_cast<int>(parts.size()), 0);
}

std::string SparePath(const JobDir& job) { return job.path() + "/spare"; }

}  // namespace

void PrepareSpareSegment(const JobDir& job, size_t current_segment_bytes) {
  const std::string spare = SparePath(job);
  if (current_segment_bytes != kMaxSegmentBytes || access(spare.c_str(), F_OK) == 0) return;
  const std::string draft = spare + ".new";
  if (Mapping::Reserve(draft, O_CREAT, kMaxSegmentBytes).ok()) {
    WarmUp(draft, kMaxSegmentBytes);
    if (rename(draft.c_str(), spare.c_str()) == 0) return;
  }
  unlink(draft.c_str());
}

bool LaneWriter::AppendSlowly(std::string_view record, Weight weight) {
  const size_t bytes = FrameBytes(record.size()) + kGapFrameBytes;
  if (!MakeRoom(bytes, weight)) {
    stream_->control->dropped_through[lane_].Store(++sequence_);
    ++stream_->control->dropped;
    return false;
  }
  FlushGap();
  if (record.size() < kLargeRecordBytes || !CommitThroughFile(record)) Commit(record);
  // The Shipper never deletes a lane's last segment, so start a small one after a huge record.
  if (bytes > kFirstSegmentBytes && Room() < kPageBytes) Reserve(Weight::kSmall).IgnoreError();
  return true;
}

// Writes a large record with a system call. Through the mapping, each page would fault and be
// zeroed first, which takes over twice as long.
bool LaneWriter::CommitThroughFile(std::string_view record) {
  const absl::StatusOr<Fd> file = OpenRegularFile(SegmentPath(), O_WRONLY);
  std::array header = RecordFrameHeader(stream_->id, sequence_ + 1, record);
  const std::array<iovec, 2> parts = {
      {{.iov_base = header.data(), .iov_len = header.size()},
       {.iov_base = const_cast<char*>(record.data()), .iov_len = record.size()}}};
  if (!file.ok() || pwritev(file->get(), parts.data(), parts.size(), static_cast<off_t>(offset_)) !=
                        std::ssize(header) + std::ssize(record)) {
    return false;
  }
  ++sequence_;
  Publish(FrameBytes(record.size()));
  return true;
}

void LaneWriter::FlushGap() {
  if (sequence_ == accounted_ || !MakeRoom(kGapFrameBytes, Weight::kSmall)) return;
  WriteGapFrame(segment_.data() + offset_, stream_->id, accounted_ + 1, sequence_);
  Publish(kGapFrameBytes);
}

void LaneWriter::RestoreIfDeleted() {
  if (segment_.size() == 0 || access(SegmentPath().c_str(), F_OK) == 0 || errno != ENOENT) return;
  const absl::StatusOr<Mapping> copy = Mapping::Reserve(SegmentPath(), O_CREAT, segment_.size());
  if (copy.ok()) segment_.bytes().copy(copy->data(), offset_);
  // The Shipper may have mapped the deleted file, so it would not see what is added to the copy.
  Unmap();
}

void LaneWriter::Unmap() {
  segment_ = Mapping();
  offset_ = 0;
}

bool LaneWriter::MakeRoom(size_t bytes, Weight weight) {
  const int64_t used = stream_->job->page().used_bytes;
  absl::Status status;
  if (bytes <= Room()) {
    // What is left of the segment is kept for scalars.
    if (weight == Weight::kBulky && !MayExceedAllowance(weight))
      status = CheckAllowance(0, stream_->job->AllowanceBytes(), weight);
  } else if (weight == Weight::kSmall && used == used_at_refusal_ && Now() < refuse_until_ &&
             !MayExceedAllowance(weight)) {
    return false;
  } else {
    status = StartSegment(bytes, weight);
  }
  if (status.ok()) return true;
  refusal_ = std::move(status);
  if (weight == Weight::kSmall) {
    refuse_until_ = Now() + std::chrono::milliseconds(10);
    used_at_refusal_ = used;
  }
  return false;
}

// The allowance bounds a backlog. While the daemon is taking data it refuses no finding, and no
// record of a lane that has no backlog: waiting would free nothing for that record.
bool LaneWriter::MayExceedAllowance(Weight weight) const {
  return stream_->control->away_since_unix_seconds == 0 &&
         (weight == Weight::kUrgent || !HasUnsynced());
}

absl::Status LaneWriter::CheckAllowance(size_t more_bytes, uint64_t allowance,
                                        Weight weight) const {
  uint64_t sixteenths = 16;
  if (weight == Weight::kBulky) sixteenths = 12;
  if (weight == Weight::kSmall) sixteenths = 15;
  const JobPage& page = stream_->job->page();
  const uint64_t used = std::max<int64_t>(page.used_bytes, 0);
  if (used + more_bytes <= allowance / 16 * sixteenths) return absl::OkStatus();
  const uint64_t cap = page.cap_bytes;
  return absl::ResourceExhaustedError(
      allowance + std::max<int64_t>(page.other_jobs_bytes, 0) < cap
          ? absl::StrFormat("the disk of the spool %s is nearly full", stream_->job->path())
          : absl::StrFormat("the spool %s is near its cap of %d MiB (SUMMARYD_SPOOL_CAP_MB)",
                            stream_->job->path(), cap / kMiB));
}

absl::Status LaneWriter::StartSegment(size_t bytes, Weight weight) {
  const uint64_t allowance = stream_->job->AllowanceBytes();
  const size_t doubled = kFirstSegmentBytes << std::min<uint64_t>(segments_made_, 16);
  const size_t usual = std::clamp<size_t>(std::min<size_t>(doubled, allowance / 32),
                                          kFirstSegmentBytes, kMaxSegmentBytes);
  const size_t needed = std::max(usual, stream_->preamble.size() + bytes);
  const size_t size = (needed + kPageBytes - 1) / kPageBytes * kPageBytes;
  if (!MayExceedAllowance(weight))
    SUMMARYD_RETURN_IF_ERROR(CheckAllowance(size, allowance, weight));

  const SegmentName name = {.index = segments_made_ + 1, .first_sequence = accounted_ + 1};
  const std::string path = stream_->path + "/" + name.Format(lane_);
  const bool is_spare =
      size == kMaxSegmentBytes && rename(SparePath(*stream_->job).c_str(), path.c_str()) == 0;
  absl::StatusOr<Mapping> segment = Mapping::Reserve(path, is_spare ? 0 : O_CREAT | O_EXCL, size);
  if (!segment.ok()) {
    unlink(path.c_str());
    return segment.status();
  }
  stream_->job->page().used_bytes += static_cast<int64_t>(size);
  ++segments_made_;
  segment_name_ = name.Format(lane_);
  if (!is_spare && weight == Weight::kSmall && bytes > 0 && size > kLargeRecordBytes)
    WarmUp(path, size);
  segment_ = *std::move(segment);
  offset_ = stream_->preamble.copy(segment_.data(), size);
  return absl::OkStatus();
}

}  // namespace summaryd::spool
