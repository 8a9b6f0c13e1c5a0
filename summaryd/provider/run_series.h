#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "runtime/base/clock.h"
#include "summaryd/follow/source.h"
#include "summaryd/provider/sampler.h"

namespace summaryd {

struct ScalarPoint {
  int64_t step = 0;
  double wall_time = 0;
  float value = 0;
};

// An event, by the index of its file in the run.
struct EventPosition {
  auto operator<=>(const EventPosition&) const = default;

  uint32_t file = 0;
  uint64_t offset = 0;
};

// A tensor or a sequence of blobs, which stays on the disk. Its `value` is its magnitude, or 0.
struct StoredPoint : ScalarPoint {
  EventPosition position;
  uint32_t index = 0;  // Among the event's values.
  uint32_t blobs = 0;
};

// Where the steps of a series went back, as at a resume.
struct StepBack {
  EventPosition position;
  int64_t step = 0;
};

// One tag's data. It has only the sampler that its data class needs, if any.
struct Series {
  std::optional<Sampler<ScalarPoint>> scalars;
  std::vector<StepBack> known_steps_back;
  double max_wall_time = 0;
  std::unique_ptr<Sampler<StoredPoint>> stored;
  uint32_t max_blobs = 0;
  tb::SummaryMetadata metadata;
};

// The sampled series of one folder's event files. Not thread-safe.
class RunSeries {
 public:
  // Takes the folder's files, in the order of their names.
  void SetFiles(std::vector<SourceFile> files);
  // Has it keep enough for samples of that many points. It may then have to read all again.
  void KeepAtLeast(size_t points);
  // Reads what is new, until the deadline.
  void Update(Source& source, Instant deadline);

  const absl::node_hash_map<std::string, Series>& series() const { return series_; }
  // Unset while it has no event.
  std::optional<double> start_unix_seconds() const { return start_; }
  const std::vector<SourceFile>& files() const { return files_; }
  uint64_t BytesLeft() const;

 private:
  struct Progress {
    FrameScanner scanner;
    uint64_t size = 0;        // What the file had when it was last read to its end.
    bool has_failed = false;  // The last read did. Each update tries again.
  };

  void StartOver();
  bool ReadFiles(Source& source, Instant deadline);
  void Observe(const Event& event, EventPosition position);
  void Add(const Event& event, const EventValue& value, uint32_t index, EventPosition position);
  Series* AddSeries(const Event& event, std::string_view tag, uint32_t index);

  std::vector<SourceFile> files_;
  std::vector<Progress> progress_;
  absl::node_hash_map<std::string, Series> series_;
  // By tag, the steps back that left too thin a sample. The next reading leaves out what they
  // remove.
  std::map<std::string, std::vector<StepBack>> steps_back_;
  bool must_reread_ = false;
  size_t points_ = 1000;  // What TensorBoard asks for by default.
  std::optional<double> start_;
};

// Reads one value of an event again. Unset if there is none, or if the event has another time.
std::optional<tb::Summary::Value> ReadValue(Source& source, const SourceFile& file, uint64_t offset,
                                            size_t index, double wall_time);

}  // namespace summaryd
