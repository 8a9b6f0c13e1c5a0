// TFRecord framing, which event files, journals and indexes share: a 64-bit length, its checksum,
// the payload, and its checksum.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "summaryd/store/disk.h"

namespace summaryd {

void AppendFrame(const google::protobuf::MessageLite& message, std::string& out);

inline constexpr size_t kFrameHeaderBytes = 12;

// Fills in the header, and the 4 bytes that follow the payload. Returns the size of the frame.
size_t SealFrame(char* frame, uint64_t payload_bytes);

// The payload's length, if `bytes` starts with a whole header whose checksum holds.
std::optional<uint64_t> FrameLength(std::string_view bytes);

struct ParsedFrame {
  enum class State : uint8_t { kWhole, kIncomplete, kCorrupt };

  State state;
  size_t size;  // Of the whole frame, as far as that is known.
  std::string_view payload;
};

// The frame at the start of `bytes`. Trusts no length beyond the largest that we write.
ParsedFrame ParseTfRecord(std::string_view bytes);

// Passes `visit` the frames that lie between `offset` and `end`, up to the first that is not whole,
// which is where TensorBoard stops too. Returns the offset at which that is.
absl::StatusOr<uint64_t> ScanFrames(File& file, uint64_t offset, uint64_t end,
                                    absl::FunctionRef<void(std::string_view)> visit);

}  // namespace summaryd
