#include "summaryd/provider/run_series.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/status.h"
#include "summaryd/provider/values.h"

namespace summaryd {
namespace {

float ChartedValue(const Reading& reading) {
  if (reading.scalar || reading.counts.nonfinite() == 0) return static_cast<float>(reading.value);
  return reading.counts.nan > 0 ? NAN : INFINITY;
}

}  // namespace

void RunSeries::SetFiles(std::vector<SourceFile> files) {
  const auto has_only_grown = [](const SourceFile& old, const SourceFile& now) {
    return old.path == now.path && old.inode == now.inode && old.size <= now.size;
  };
  if (std::ranges::mismatch(files_, files, has_only_grown).in1 != files_.end()) {
    steps_back_.clear();
    StartOver();
  }
  files_ = std::move(files);
  progress_.resize(files_.size());
}

void RunSeries::KeepAtLeast(size_t points) {
  if (points <= points_) return;
  points_ = points;
  StartOver();
}

void RunSeries::StartOver() {
  series_.clear();
  progress_ = std::vector<Progress>(files_.size());
  start_.reset();
  must_reread_ = false;
}

void RunSeries::Update(Source& source, Instant deadline) {
  if (!ReadFiles(source, deadline) || !must_reread_) return;
  StartOver();
  ReadFiles(source, deadline);
}

bool RunSeries::ReadFiles(Source& source, Instant deadline) {
  for (uint32_t index = 0; index < files_.size(); ++index) {
    const SourceFile& file = files_[index];
    Progress& progress = progress_[index];
    if (progress.size == file.size) continue;
    const auto read = [&](uint64_t offset, size_t size) -> absl::StatusOr<std::string> {
      if (Now() > deadline) return absl::DeadlineExceededError("");
      return source.Read(file.path, offset, size);
    };
    const auto observe = [&](const Event& event, uint64_t begin, uint64_t) {
      Observe(event, {.file = index, .offset = begin});
    };
    const uint64_t offset = progress.scanner.offset();
    const absl::Status status = progress.scanner.ScanFile(read, file.size, EventsOfFrames(observe));
    // Points that come after those of a later file would remove them, as a resume does.
    must_reread_ |= progress.has_failed && progress.scanner.offset() != offset;
    if (absl::IsDeadlineExceeded(status)) return false;
    if (!status.ok() && !progress.has_failed)
      spdlog::warn("{}; its charts lack points until it can be read", MessageOf(status));
    progress.has_failed = !status.ok();
    if (status.ok()) progress.size = file.size;
  }
  return true;
}

uint64_t RunSeries::BytesLeft() const {
  uint64_t left = 0;
  for (size_t i = 0; i < files_.size(); ++i) {
    if (progress_[i].size != files_[i].size && !progress_[i].has_failed)
      left += files_[i].size - progress_[i].scanner.offset();
  }
  return left;
}

void RunSeries::Observe(const Event& event, EventPosition position) {
  if (!start_ || event.wall_time_unix_seconds < *start_) start_ = event.wall_time_unix_seconds;
  for (uint32_t i = 0; i < event.values.size(); ++i) Add(event, event.values[i], i, position);
  if (!event.has_graph || !event.values.empty()) return;
  if (const std::optional<tb::Summary::Value> graph = ValueAt(event, 0)) {
    EventValue value;
    value.tag = graph->tag();
    Add(event, value, 0, position);
  }
}

Series* RunSeries::AddSeries(const Event& event, std::string_view tag, uint32_t index) {
  const std::optional<tb::Summary::Value> first = ValueAt(event, index);
  if (!first) return nullptr;
  Series& series = series_[std::string(tag)];
  series.metadata = MetadataOf(*first);
  if (series.metadata.data_class() == tb::SummaryMetadata::DATA_CLASS_SCALAR) {
    series.scalars.emplace(points_);
  } else if (series.metadata.data_class() != tb::SummaryMetadata::DATA_CLASS_UNKNOWN) {
    series.stored = std::make_unique<Sampler<StoredPoint>>(points_);
  }
  if (const auto known = steps_back_.find(std::string(tag)); known != steps_back_.end())
    series.known_steps_back = known->second;
  return &series;
}

void RunSeries::Add(const Event& event, const EventValue& value, uint32_t index,
                    EventPosition position) {
  const auto found = series_.find(absl::string_view(value.tag.data(), value.tag.size()));
  Series* series = found != series_.end() ? &found->second : AddSeries(event, value.tag, index);
  if (series == nullptr || std::ranges::any_of(series->known_steps_back, [&](const StepBack& back) {
        return position < back.position && event.step >= back.step;
      }))
    return;
  const ScalarPoint point = {.step = event.step,
                             .wall_time = event.wall_time_unix_seconds,
                             .value = ChartedValue(value.reading)};
  bool is_dense = true;
  using enum EventValue::Kind;
  if (series->scalars && value.reading.scalar) {
    is_dense = series->scalars->Add(point);
  } else if (series->stored && value.kind != kScalar) {
    const bool is_media = value.kind == kImage || value.kind == kAudio;
    uint32_t blobs = 0;
    if (series->metadata.data_class() == tb::SummaryMetadata::DATA_CLASS_BLOB_SEQUENCE) {
      if (value.kind == kHistogram) return;
      blobs = value.kind == kImage
                  ? 3
                  : BlobsOf(ValueAt(event, index).value_or(tb::Summary::Value())).size();
    } else if (is_media) {
      return;
    }
    series->max_blobs = std::max(series->max_blobs, blobs);
    is_dense = series->stored->Add({point, position, index, blobs});
  } else {
    return;
  }
  series->max_wall_time = std::max(series->max_wall_time, point.wall_time);
  if (is_dense) return;
  std::vector<StepBack>& steps_back = steps_back_[std::string(value.tag)];
  std::erase_if(steps_back, [&](const StepBack& back) {
    return back.position <= position && back.step >= event.step;
  });
  steps_back.push_back({.position = position, .step = event.step});
  must_reread_ = true;
}

std::optional<tb::Summary::Value> ReadValue(Source& source, const SourceFile& file, uint64_t offset,
                                            size_t index, double wall_time) {
  if (offset >= file.size) return std::nullopt;
  const size_t size =
      ParseTfRecord(source.Read(file.path, offset, kFrameHeaderBytes).value_or("")).size;
  const std::string bytes = source.Read(file.path, offset, size).value_or("");
  Event event;
  if (!ParseEvent(ParseTfRecord(bytes).payload, event) || event.wall_time_unix_seconds != wall_time)
    return std::nullopt;
  return ValueAt(event, index);
}

}  // namespace summaryd
