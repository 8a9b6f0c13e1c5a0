// Reads the events of any writer, and trusts nothing in them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/findings/tracker.h"
#include "summaryd/events/framing.h"
#include "summaryd/tb/event.pb.h"

namespace summaryd {

// One value of an event's summary.
struct EventValue {
  // Each is the number of the field that holds such a value.
  enum class Kind : uint8_t {
    kOther = 0,
    kScalar = tb::Summary::Value::kSimpleValueFieldNumber,
    kImage = tb::Summary::Value::kImageFieldNumber,
    kHistogram = tb::Summary::Value::kHistoFieldNumber,
    kAudio = tb::Summary::Value::kAudioFieldNumber,
    kTensor = tb::Summary::Value::kTensorFieldNumber,
  };

  // Parses the whole value, with an image's bytes or a histogram's buckets. Unset if it is invalid.
  std::optional<tb::Summary::Value> Whole() const;

  std::string_view tag;
  Kind kind = Kind::kOther;
  // A file may name a tensor's plugin only at the first value of its tag.
  std::optional<std::string_view> plugin;
  // For a scalar, a histogram or a tensor of floats. Its size is 0 for any other value.
  Reading reading;
  double min = 0;  // The least and the largest finite value.
  double max = 0;
  std::string_view encoded;

  bool is_tensor() const { return kind == Kind::kTensor; }
};

// Borrows the bytes that it was parsed from.
struct Event {
  double wall_time_unix_seconds = 0;
  int64_t step = 0;
  bool is_version = false;
  bool has_summary = false;
  bool has_session_log = false;
  bool has_graph = false;  // A graph, or the metadata of a graph's run.
  std::vector<EventValue> values;
  std::string_view stock;  // The event without summaryd's own fields, which are the rest of these.

  std::string_view fact;    // A summaryd.v1.Record.
  std::string_view stream;  // A summaryd.v1.StreamHeader.
  uint64_t stream_id = 0;   // 0 means the same stream as in the last event that has an id.
  uint64_t data_sequence = 0;
  uint64_t urgent_sequence = 0;
};

// Returns false for an event that would stop one of TensorBoard's loaders.
bool ParseEvent(std::string_view payload, Event& event);

// Lets a FrameScanner pass on events. Its callbacks must outlive it.
class EventsOfFrames {
 public:
  using OnEvent = absl::FunctionRef<void(const Event& event, uint64_t begin, uint64_t end)>;

  explicit EventsOfFrames(OnEvent on_event,
                          std::optional<FrameScanner::OnDamage> on_damage = std::nullopt)
      : on_event_(on_event), on_damage_(std::move(on_damage)) {}

  void operator()(std::string_view payload, uint64_t begin, uint64_t end) const;

 private:
  OnEvent on_event_;
  std::optional<FrameScanner::OnDamage> on_damage_;
  mutable Event event_;  // Kept so that its memory is reused.
};

// Whether a plugin's tensors are values of the model, as opposed to curves, meshes and the like.
bool IsCheckedPlugin(std::string_view plugin);

// Reads a tensor record of Write as the same tensor in an event file would be read.
Reading ReadingOf(const v1::Tensor& tensor);

}  // namespace summaryd
