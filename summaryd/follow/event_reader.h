// Reads the events of any writer, without trusting them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "runtime/findings/tracker.h"
#include "summaryd/follow/source.h"
#include "summaryd/ingest/value_judge.h"

namespace summaryd {

// A scalar, a histogram or a numeric tensor, in the legacy encoding or as a tensor.
struct EventValue {
  std::string_view tag;
  // A tensor's plugin, which a file need name only at a tag's first value.
  std::optional<std::string_view> plugin;
  bool is_tensor = false;
  Reading reading;
  double min = 0;  // Of the finite values, for both.
  double max = 0;
};

// Borrows the bytes that it was parsed from.
struct Event {
  double wall_time_unix_seconds = 0;
  int64_t step = 0;
  bool is_version = false;
  bool has_summary = false;
  std::vector<EventValue> values;
  // What only summaryd writes: a summaryd.v1.Record, and a summaryd.v1.StreamHeader.
  std::string_view fact;
  std::string_view stream;
  uint64_t stream_id = 0;  // 0: that of the last event that has one.
  std::string_view stock;  // The event up to the first of summaryd's own fields.
};

// What a tensor record of Write holds, read as the same tensor in an event file would be.
Reading ReadingOf(const v1::Tensor& tensor);

// Whether the file is something other than an event file, such as a CSV export. An event file whose
// start is damaged has a record within its first MiB.
absl::StatusOr<bool> IsOtherKindOfFile(Source& source, const SourceFile& file);

// False for what would stop one of TensorBoard's loaders.
bool ParseEvent(std::string_view payload, Event& event);

// Takes an event file apart, a piece at a time. It goes on after damage, at the next whole record.
class EventScanner {
 public:
  using OnEvent = absl::FunctionRef<void(const Event& event, uint64_t begin, uint64_t end)>;
  using OnDamage = absl::FunctionRef<void(uint64_t offset, std::string_view what)>;

  explicit EventScanner(uint64_t offset = 0) : offset_(offset) {}

  // `bytes` start at offset(). What it leaves of them has to come again.
  void Scan(std::string_view bytes, OnEvent on_event, OnDamage on_damage);

  uint64_t offset() const { return offset_; }
  // The least that the next Scan() needs to get on.
  size_t needed() const { return needed_; }
  // What is left is no record's start. It may yet be filled in, so the scanner waits there.
  bool stuck() const { return stuck_; }

 private:
  uint64_t offset_;
  size_t needed_ = 0;
  bool stuck_ = false;
  bool within_damage_ = false;
  Event event_;
};

// How much of a file to read at a time.
inline constexpr size_t kChunkBytes = size_t{4} << 20U;

// Reads a file once, as far as its listed size. A torn tail is no damage: its writer may be at
// work.
absl::Status ReadEvents(Source& source, const SourceFile& file, EventScanner& scanner,
                        EventScanner::OnEvent on_event, EventScanner::OnDamage on_damage);

}  // namespace summaryd
