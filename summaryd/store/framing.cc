#include "summaryd/store/framing.h"

#include <algorithm>
#include <bit>
#include <cstring>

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

std::optional<uint64_t> FrameLength(std::string_view bytes) {
  if (bytes.size() < kFrameHeaderBytes || !CrcHolds(bytes, kLengthBytes)) return std::nullopt;
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  return length;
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

absl::StatusOr<uint64_t> ScanFrames(File& file, uint64_t offset, uint64_t end,
                                    absl::FunctionRef<void(std::string_view)> visit) {
  for (size_t needed = kFrameHeaderBytes; offset + needed <= end;) {
    const size_t size = std::min<uint64_t>(std::max(needed, 256 * kKiB), end - offset);
    SUMMARYD_ASSIGN_OR_RETURN(const std::string chunk, file.Read(offset, size));
    if (chunk.size() < needed) break;
    std::string_view rest = chunk;
    ParsedFrame frame = ParseTfRecord(rest);
    for (; frame.state == ParsedFrame::State::kWhole; frame = ParseTfRecord(rest)) {
      visit(frame.payload);
      rest.remove_prefix(frame.size);
      offset += frame.size;
    }
    if (frame.state == ParsedFrame::State::kCorrupt) break;
    needed = frame.size;
  }
  return offset;
}

}  // namespace summaryd
