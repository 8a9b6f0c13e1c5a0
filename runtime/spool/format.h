// The spool's bytes, as docs/spool-format.md describes them. Nothing here does I/O.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace summaryd::spool {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

inline constexpr uint32_t kFormatVersion = 1;

enum class Lane : uint8_t { kData, kUrgent };
inline constexpr std::array<Lane, 2> kLanes = {Lane::kUrgent, Lane::kData};

// One T for each lane.
template <typename T>
struct PerLane {
  T& operator[](Lane lane) { return values[static_cast<size_t>(lane)]; }
  const T& operator[](Lane lane) const { return values[static_cast<size_t>(lane)]; }

  std::array<T, 2> values{};
};

inline constexpr uint64_t kMaxSequence = (uint64_t{1} << 48U) - 1;

// A sequence number that shares one atomic word with 16 check bits, so that a kill cannot tear it
// and damage reads as 0.
class CheckedSequence {
 public:
  void Store(uint64_t sequence) { word_.store(Pack(sequence), std::memory_order_release); }
  uint64_t Load() const {
    const uint64_t word = word_.load(std::memory_order_acquire);
    return word == Pack(word & kMaxSequence) ? word & kMaxSequence : 0;
  }

 private:
  static uint64_t Pack(uint64_t sequence) {
    return sequence | ((sequence * 0x9E3779B97F4A7C15U) & ~kMaxSequence);
  }

  std::atomic<uint64_t> word_;
};

// Text in shared memory. A read that races with a write may be garbled, but stays in bounds.
template <size_t kCapacity>
class SharedText {
 public:
  void Store(std::string_view text) {
    size_.store(text.copy(bytes_.data(), kCapacity), std::memory_order_release);
  }
  std::string Load() const {
    return {bytes_.data(), std::min<uint64_t>(size_.load(std::memory_order_acquire), kCapacity)};
  }

 private:
  std::atomic<uint64_t> size_;
  std::array<char, kCapacity> bytes_;
};

// The latest signal with which a scheduler may have announced the job's end.
struct Notice {
  std::atomic<uint32_t> signal;        // 0 if there has been none.
  std::atomic<uint32_t> follows_peer;  // The launcher sent it because another rank had ended.
  std::atomic<double> unix_seconds;
};

// The out-of-memory kills in a job's cgroup. The writer sets it up, and the Shipper goes on.
struct OomKills {
  enum Verdict : uint8_t { kUnread, kSame, kRose };

  SharedText<512> file;            // The file that counts them. Empty if there is none.
  std::atomic<uint64_t> outlived;  // The count of those that did not end the job.
  std::atomic<uint64_t> last_read;
  std::atomic<double> read_unix_seconds;
  std::atomic<uint64_t> verdict;  // Whether there were more at the stream's end.
};

// The processes that a rank's launcher has started on this host. The writer sets it up, and the
// Shipper goes on.
struct Peers {
  std::atomic<uint32_t> launcher;  // Its pid. 0 if they are not counted.
  std::atomic<uint32_t> most;      // The number of ranks on this host, or a bound on it.
  std::atomic<uint64_t> count;     // As it was a few seconds ago, or is now if that is more.
  std::atomic<double> counted_unix_seconds;
};

// A stream's "control" file, mapped by its writer and its Shipper.
struct StreamControl {
  static constexpr std::string_view kMagic = "smrydctl";

  std::array<char, 8> magic;
  uint32_t version;

  // Set by the writer.
  // If set, a process that ends without closing raises no alert.
  std::atomic<uint32_t> death_is_normal;
  PerLane<CheckedSequence> committed;  // The last frame that is whole.
  PerLane<CheckedSequence> dropped_through;
  std::atomic<uint64_t> dropped;  // Records refused, for lack of room or by a limit.
  std::atomic<int64_t> last_step;
  std::atomic<uint32_t> closed;           // No record follows, and `exit` is final.
  std::atomic<uint32_t> flush_requested;  // A counter.
  SharedText<1024> exit;                  // A summaryd.v1.Exit.

  // Set by both: when the writer was last known to be alive.
  std::atomic<double> alive_unix_seconds;

  // Set by the Shipper.
  PerLane<CheckedSequence> written;
  PerLane<CheckedSequence> synced;
  std::atomic<uint32_t> flush_done;             // The value of flush_requested that has been met.
  std::atomic<uint32_t> delivered;              // The daemon has stored everything.
  std::atomic<uint32_t> changes;                // A futex, bumped for a writer that waits.
  std::atomic<uint32_t> stop_requested;         // Set with `stop`. The writer clears it.
  std::atomic<double> away_since_unix_seconds;  // 0 while delivery works.
  SharedText<512> last_error;
  // A file may end before any of the fields below.

  SharedText<1024> stop;  // An incident's id, a space, and a line for people.
  // Set by the Shipper: when the daemon last took data.
  std::atomic<double> progress_unix_seconds;
  uint32_t unused;
  // Set by the writer, which is waiting for room in the spool. The Shipper clears it.
  std::atomic<uint32_t> sync_requested;
  // Set by the writer: findings wait in the spool until then, because a watch's step is under way.
  std::atomic<double> findings_held_until_unix_seconds;
  // Set by the Shipper: a logging call need not wait for the urgent lane up to here.
  CheckedSequence told;
  // Set by the Shipper, from the daemon's RuleHints. Bit N is set for a streak of N bad values.
  std::array<std::atomic<uint64_t>, 2> counted_streaks;
  // Also from there. It stays 0 until a daemon has answered.
  std::atomic<uint32_t> status_is_unwanted;
  // Set by the Shipper: a try that began after the stream's end has failed.
  std::atomic<uint32_t> last_try_failed;
  // Set by the writer's signal handler.
  Notice notice;
  std::atomic<uint64_t> steps_since_notice;  // Set by the writer; see StepCounter.
  // Set before `closed`: the process is dying of the notice's signal, and `exit` is not set.
  std::atomic<uint64_t> ended_by_signal;
  OomKills oom_kills;
  Peers peers;
};
static_assert(sizeof(StreamControl) == 3384, "the layout is part of the format");

// Sets up a zeroed control block.
void InitializeControl(StreamControl& control, bool death_is_normal);

// Records of the data lane that the daemon has not yet written.
uint64_t Backlog(const StreamControl& control);

// The start of a segment, and the whole of a stream's "header" file. Its size is a multiple of 8.
std::string EncodePreamble(std::string_view stream_header);

struct Preamble {
  uint32_t version;
  std::string_view stream_header;
  size_t end;
};
std::optional<Preamble> ParsePreamble(std::string_view bytes);

inline constexpr size_t kFrameHeaderBytes = 16;

inline size_t FrameBytes(size_t payload_bytes) {
  return kFrameHeaderBytes + ((payload_bytes + 7) / 8 * 8);
}

inline constexpr size_t kGapFrameBytes = kFrameHeaderBytes + 8;

// These two write a frame into zeroed memory of FrameBytes(record.size()) or kGapFrameBytes.
void WriteRecordFrame(char* out, uint64_t stream_id, uint64_t sequence, std::string_view record);
void WriteGapFrame(char* out, uint64_t stream_id, uint64_t first_sequence, uint64_t last_sequence);

// Writes the frame around a record that is already in its place.
void SealRecordFrame(char* frame, uint64_t stream_id, uint64_t sequence, size_t record_bytes);
// What comes before the record in its frame.
std::array<char, kFrameHeaderBytes> RecordFrameHeader(uint64_t stream_id, uint64_t sequence,
                                                      std::string_view record);

// A record, or a gap: sequence numbers that the writer had no room for.
struct Frame {
  uint64_t first_sequence;
  uint64_t sequence;
  std::optional<std::string_view> record;
  size_t begin;
  size_t end;
};

// The frame at `offset`, if it is whole and its checksum holds.
std::optional<Frame> ParseFrame(std::string_view segment, size_t offset, uint64_t stream_id);

// The first such frame at or after `offset`.
std::optional<Frame> FindFrame(std::string_view segment, size_t offset, uint64_t stream_id);

struct SegmentName {
  uint64_t index;           // Counts a lane's segments, from 1.
  uint64_t first_sequence;  // The first sequence number that the segment covers.

  std::string Format(Lane lane) const;
  static std::optional<SegmentName> Parse(Lane lane, std::string_view name);
};

}  // namespace summaryd::spool
