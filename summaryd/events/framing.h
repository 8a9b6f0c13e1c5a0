// TFRecord framing, which event files, journals and indexes share. A frame is a 64-bit length, the
// length's checksum, the payload, and the payload's checksum.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace summaryd {

inline constexpr size_t kFrameHeaderBytes = 12;
// How much of a file to read at a time.
inline constexpr size_t kChunkBytes = size_t{4} << 20U;

void AppendFrame(const google::protobuf::MessageLite& message, std::string& out);

// Writes the header and the last checksum around a payload that is in place already. Returns the
// size of the frame.
size_t SealFrame(char* frame, uint64_t payload_bytes);

struct ParsedFrame {
  enum class State : uint8_t { kWhole, kIncomplete, kCorrupt };

  State state;
  size_t size;  // The size of the whole frame, as far as it is known.
  std::string_view payload;
};

// Parses the frame at the start of `bytes`. A length over the largest that we write is corrupt.
ParsedFrame ParseTfRecord(std::string_view bytes);

// Parses a file that holds one framed message. Returns an empty message if the file is damaged.
template <typename Message>
Message ParseFramed(std::string_view bytes) {
  Message message;
  return message.ParseFromString(std::string(ParseTfRecord(bytes).payload)) ? message : Message();
}

// Returns the offset of the next frame header after the start of `bytes`, or else their size.
size_t FindNextFrame(std::string_view bytes);

// Returns `size` bytes of a file from `offset`, or fewer where the file ends.
using ReadAt = absl::FunctionRef<absl::StatusOr<std::string>(uint64_t offset, size_t size)>;

// Splits a file into its frames, a piece at a time.
class FrameScanner {
 public:
  // `begin` and `end` are the frame's offsets in the file.
  using OnFrame = absl::FunctionRef<void(std::string_view payload, uint64_t begin, uint64_t end)>;
  using OnDamage = absl::FunctionRef<void(uint64_t offset, std::string_view what)>;
  // TensorBoard stops at the first damaged frame. Our readers go on at the next whole one.
  enum class AtDamage : uint8_t { kGoOn, kStop };

  explicit FrameScanner(uint64_t offset = 0, AtDamage at_damage = AtDamage::kGoOn)
      : offset_(offset), at_damage_(at_damage) {}

  // `bytes` start at offset(). The bytes that it does not consume must be passed again.
  void Scan(std::string_view bytes, OnFrame on_frame, OnDamage on_damage = IgnoreDamage);
  // Scans from offset() to `size`. An incomplete last frame is no damage, because its writer may
  // still be writing it.
  absl::Status ScanFile(ReadAt read, uint64_t size, OnFrame on_frame,
                        OnDamage on_damage = IgnoreDamage);

  uint64_t offset() const { return offset_; }
  // The fewest bytes with which the next Scan() can advance.
  size_t needed() const { return needed_; }
  // Whether no frame starts at offset() or after it. A writer may yet fill those bytes in.
  bool stuck() const { return stuck_; }

  static void IgnoreDamage(uint64_t /*offset*/, std::string_view /*what*/) {}

 private:
  uint64_t offset_;
  AtDamage at_damage_;
  size_t needed_ = 0;
  bool stuck_ = false;
  bool within_damage_ = false;
};

}  // namespace summaryd
