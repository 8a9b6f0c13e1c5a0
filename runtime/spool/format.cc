#include "runtime/spool/format.h"

#include <cstring>

#include "absl/strings/str_format.h"
#include "runtime/base/checksum.h"
#include "runtime/base/text.h"

namespace summaryd::spool {
namespace {

constexpr std::string_view kPreambleMagic = "smrydspl";
constexpr uint32_t kGapFlag = 1U << 31U;

struct PreambleHeader {
  std::array<char, 8> magic;
  uint32_t crc;  // Covers the two fields below and the stream header.
  uint32_t version;
  uint64_t stream_header_bytes;
};

struct FrameHeader {
  uint32_t crc;  // Covers the two fields below and the payload.
  uint32_t length_and_flag;
  uint64_t sequence;
};
static_assert(sizeof(FrameHeader) == kFrameHeaderBytes);

// Seeding with the stream's id keeps a frame inside a logged payload from passing for a real one.
uint32_t FrameCrc(const char* frame, size_t payload_bytes, uint64_t stream_id) {
  return Crc32c({frame + 4, kFrameHeaderBytes - 4 + payload_bytes},
                static_cast<uint32_t>(stream_id));
}

uint32_t PreambleCrc(std::string_view bytes, size_t stream_header_bytes) {
  constexpr size_t kFrom = offsetof(PreambleHeader, version);
  return Crc32c(bytes.substr(kFrom, sizeof(PreambleHeader) - kFrom + stream_header_bytes));
}

void Seal(char* frame, uint64_t stream_id, uint64_t sequence, uint32_t flag, size_t payload_bytes) {
  const FrameHeader header = {.crc = 0,
                              .length_and_flag = static_cast<uint32_t>(payload_bytes) | flag,
                              .sequence = sequence};
  std::memcpy(frame, &header, sizeof header);
  const uint32_t crc = FrameCrc(frame, payload_bytes, stream_id);
  std::memcpy(frame, &crc, sizeof crc);
}

void WriteFrame(char* out, uint64_t stream_id, uint64_t sequence, uint32_t flag,
                std::string_view payload) {
  payload.copy(out + kFrameHeaderBytes, payload.size());
  Seal(out, stream_id, sequence, flag, payload.size());
}

std::string_view LanePrefix(Lane lane) { return lane == Lane::kData ? "data-" : "urgent-"; }

}  // namespace

void InitializeControl(StreamControl& control, bool death_is_normal) {
  control.version = kFormatVersion;
  control.death_is_normal = death_is_normal ? 1 : 0;
  StreamControl::kMagic.copy(control.magic.data(), control.magic.size());
}

uint64_t Backlog(const StreamControl& control) {
  const uint64_t committed = control.committed[Lane::kData].Load();
  return committed - std::min(committed, control.written[Lane::kData].Load());
}

std::string EncodePreamble(std::string_view stream_header) {
  PreambleHeader header = {.magic = {},
                           .crc = 0,
                           .version = kFormatVersion,
                           .stream_header_bytes = stream_header.size()};
  kPreambleMagic.copy(header.magic.data(), header.magic.size());
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes += stream_header;
  header.crc = PreambleCrc(bytes, stream_header.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  bytes.resize((bytes.size() + 7) / 8 * 8);
  return bytes;
}

std::optional<Preamble> ParsePreamble(std::string_view bytes) {
  PreambleHeader header{};
  if (bytes.size() < sizeof header || !bytes.starts_with(kPreambleMagic)) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  const uint64_t size = header.stream_header_bytes;
  if (size > bytes.size() - sizeof header || header.crc != PreambleCrc(bytes, size)) {
    return std::nullopt;
  }
  return Preamble{.version = header.version,
                  .stream_header = bytes.substr(sizeof header, size),
                  .end = sizeof header + ((size + 7) / 8 * 8)};
}

void WriteRecordFrame(char* out, uint64_t stream_id, uint64_t sequence, std::string_view record) {
  WriteFrame(out, stream_id, sequence, 0, record);
}

void SealRecordFrame(char* frame, uint64_t stream_id, uint64_t sequence, size_t record_bytes) {
  Seal(frame, stream_id, sequence, 0, record_bytes);
}

std::array<char, kFrameHeaderBytes> RecordFrameHeader(uint64_t stream_id, uint64_t sequence,
                                                      std::string_view record) {
  FrameHeader header = {
      .crc = 0, .length_and_flag = static_cast<uint32_t>(record.size()), .sequence = sequence};
  header.crc = Crc32c(record, FrameCrc(reinterpret_cast<const char*>(&header), 0, stream_id));
  return std::bit_cast<std::array<char, kFrameHeaderBytes>>(header);
}

void WriteGapFrame(char* out, uint64_t stream_id, uint64_t first_sequence, uint64_t last_sequence) {
  WriteFrame(out, stream_id, last_sequence, kGapFlag,
             {reinterpret_cast<const char*>(&first_sequence), sizeof first_sequence});
}

std::optional<Frame> ParseFrame(std::string_view segment, size_t offset, uint64_t stream_id) {
  FrameHeader header{};
  if (offset + sizeof header > segment.size()) return std::nullopt;
  std::memcpy(&header, segment.data() + offset, sizeof header);
  const size_t length = header.length_and_flag & ~kGapFlag;
  if (header.sequence == 0 || header.sequence >= kMaxSequence ||
      length > segment.size() - offset - sizeof header ||
      header.crc != FrameCrc(segment.data() + offset, length, stream_id)) {
    return std::nullopt;
  }
  const std::string_view payload = segment.substr(offset + sizeof header, length);
  uint64_t first_sequence = header.sequence;
  const bool is_gap = (header.length_and_flag & kGapFlag) != 0;
  if (is_gap) {
    if (length != sizeof first_sequence) return std::nullopt;
    std::memcpy(&first_sequence, payload.data(), length);
    if (first_sequence == 0 || first_sequence > header.sequence) return std::nullopt;
  }
  // Built in place, because a copy would stall on the stores before it.
  return std::make_optional<Frame>(first_sequence, header.sequence,
                                   is_gap ? std::nullopt : std::optional(payload), offset,
                                   offset + FrameBytes(length));
}

std::optional<Frame> FindFrame(std::string_view segment, size_t offset, uint64_t stream_id) {
  for (; offset < segment.size(); offset += 8) {
    if (std::optional<Frame> frame = ParseFrame(segment, offset, stream_id)) return frame;
  }
  return std::nullopt;
}

std::string SegmentName::Format(Lane lane) const {
  return absl::StrFormat("%s%010d-%d", LanePrefix(lane), index, first_sequence);
}

std::optional<SegmentName> SegmentName::Parse(Lane lane, std::string_view name) {
  if (!name.starts_with(LanePrefix(lane))) return std::nullopt;
  const std::string_view numbers = name.substr(LanePrefix(lane).size());
  const size_t dash = numbers.find('-');
  const SegmentName parsed = {
      .index = ParseUnsigned(numbers.substr(0, dash)).value_or(0),
      .first_sequence = ParseUnsigned(numbers.substr(dash + 1)).value_or(0)};
  if (parsed.Format(lane) != name) return std::nullopt;
  return parsed;
}

}  // namespace summaryd::spool
