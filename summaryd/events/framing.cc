#include "summaryd/events/framing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"

namespace summaryd {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr size_t kCrcBytes = 4;
static_assert(kFrameHeaderBytes == kLengthBytes + kCrcBytes);

uint32_t MaskedCrc(std::string_view bytes) { return std::rotr(Crc32c(bytes), 15) + 0xA282EAD8U; }

// Writes the checksum of `size` bytes after them.
void PutCrc(char* bytes, size_t size) {
  const uint32_t crc = MaskedCrc({bytes, size});
  std::memcpy(bytes + size, &crc, sizeof crc);
}

// Whether the first `size` bytes are followed by their checksum.
bool CrcHolds(std::string_view bytes, size_t size) {
  const uint32_t crc = MaskedCrc(bytes.substr(0, size));
  return std::memcmp(&bytes[size], &crc, sizeof crc) == 0;
}

// Returns the payload's length, if `bytes` starts with a whole header whose checksum holds.
std::optional<uint64_t> FrameLength(std::string_view bytes) {
  if (bytes.size() < kFrameHeaderBytes || !CrcHolds(bytes, kLengthBytes)) return std::nullopt;
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  return length;
}

}  // namespace

void AppendFrame(const google::protobuf::MessageLite& message, std::string& out) {
  const uint64_t length = message.ByteSizeLong();
  const size_t begin = out.size();
  out.resize(begin + kFrameHeaderBytes + length + kCrcBytes);
  message.SerializeWithCachedSizesToArray(
      reinterpret_cast<uint8_t*>(&out[begin + kFrameHeaderBytes]));
  SealFrame(&out[begin], length);
}

size_t SealFrame(char* frame, uint64_t payload_bytes) {
  std::memcpy(frame, &payload_bytes, kLengthBytes);
  PutCrc(frame, kLengthBytes);
  PutCrc(frame + kFrameHeaderBytes, payload_bytes);
  return kFrameHeaderBytes + payload_bytes + kCrcBytes;
}

ParsedFrame ParseTfRecord(std::string_view bytes) {
  using enum ParsedFrame::State;
  if (bytes.size() < kFrameHeaderBytes)
    return {.state = kIncomplete, .size = kFrameHeaderBytes, .payload = {}};
  const uint64_t length = FrameLength(bytes).value_or(UINT64_MAX);
  if (length > kMaxMessageBytes) return {.state = kCorrupt, .size = 0, .payload = {}};
  const size_t size = kFrameHeaderBytes + length + kCrcBytes;
  if (bytes.size() < size) return {.state = kIncomplete, .size = size, .payload = {}};
  if (!CrcHolds(bytes.substr(kFrameHeaderBytes), length))
    return {.state = kCorrupt, .size = size, .payload = {}};
  return {.state = kWhole, .size = size, .payload = bytes.substr(kFrameHeaderBytes, length)};
}

size_t FindNextFrame(std::string_view bytes) {
  for (size_t at = 1; at + kFrameHeaderBytes <= bytes.size(); ++at) {
    // The high bytes of every length that we accept are zero, which is quick to test.
    if (bytes[at + 7] == 0 && bytes[at + 4] == 0 && FrameLength(bytes.substr(at))) return at;
  }
  return bytes.size();
}

void FrameScanner::Scan(std::string_view bytes, OnFrame on_frame, OnDamage on_damage) {
  using enum ParsedFrame::State;
  stuck_ = false;
  while (true) {
    const ParsedFrame frame = ParseTfRecord(bytes);
    needed_ = frame.size;
    if (frame.state == kIncomplete) return;
    size_t size = frame.size;
    if (frame.state == kWhole) {
      within_damage_ = false;
      on_frame(frame.payload, offset_, offset_ + size);
    } else {
      // The frame may be torn, so its length is not trusted even if the length's checksum holds.
      size = FindNextFrame(bytes);
      if (at_damage_ == AtDamage::kStop || (size == bytes.size() && bytes.size() < kMiB)) {
        stuck_ = true;
        needed_ = kFrameHeaderBytes;
        return;
      }
      if (size == bytes.size()) size -= kFrameHeaderBytes;
      if (!std::exchange(within_damage_, true)) {
        on_damage(offset_, frame.size == 0 && FrameLength(bytes)
                               ? "a record is over the limit of 67 MiB"
                               : "a checksum is wrong");
      }
    }
    offset_ += size;
    bytes.remove_prefix(size);
  }
}

absl::Status FrameScanner::ScanFile(ReadAt read, uint64_t size, OnFrame on_frame,
                                    OnDamage on_damage) {
  const bool goes_on = at_damage_ == AtDamage::kGoOn;
  while (offset_ < size) {
    if (offset_ + needed_ > size) {
      if (!goes_on) break;
      // A frame that runs past the end of the file is damaged if a whole frame starts inside it.
      SUMMARYD_ASSIGN_OR_RETURN(const std::string tail, read(offset_, size - offset_));
      std::string_view rest = tail;
      while (!rest.empty() && ParseTfRecord(rest).state != ParsedFrame::State::kWhole)
        rest.remove_prefix(FindNextFrame(rest));
      if (rest.empty()) break;
      if (rest.size() < tail.size()) on_damage(offset_, "a record is cut short");
      *this = FrameScanner(offset_ + tail.size() - rest.size());
    }
    const size_t wanted = std::min<uint64_t>(std::max(needed_, kChunkBytes), size - offset_);
    const bool is_last = offset_ + wanted == size;
    SUMMARYD_ASSIGN_OR_RETURN(const std::string bytes, read(offset_, wanted));
    Scan(bytes, on_frame, on_damage);
    if (bytes.size() < wanted || (stuck_ && (is_last || !goes_on))) break;
  }
  if (stuck_) on_damage(offset_, "a checksum is wrong");
  return absl::OkStatus();
}

}  // namespace summaryd
