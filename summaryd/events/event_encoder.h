#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "summaryd/tb/event.pb.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// Where a record stands in its stream. With sequence 0 it has no position.
struct Position {
  uint64_t stream_id = 0;  // In an event, 0 is the stream that the file last named.
  v1::Lane lane = v1::LANE_DATA;
  uint64_t sequence = 0;
};

// A scalar of the data lane, which nearly every record is.
struct PlainScalar {
  std::string_view tag;
  int64_t step = 0;
  double wall_time_unix_seconds = 0;
  double value = 0;
  uint64_t sequence = 0;
};

// Markdown for the Text tab that travels in the same event as the record that caused it, so that
// it too is stored exactly once.
struct Annotation {
  std::string tag;
  std::string markdown;
};

// Everything below appends framed TensorBoard events to `out`, in the forms that PyTorch writes.

// What starts each file.
void AppendVersionEvent(double unix_seconds, std::string& out);
// A SessionLog.START with no position.
void AppendStartEvent(int64_t step, double unix_seconds, std::string& out);
void AppendStreamEvent(const v1::StreamHeader& header, double unix_seconds, std::string& out);

// `record` has passed ParseRecord(). A summary is stored under `tag`, and its bulk is moved out.
void AppendRecordEvent(v1::Record& record, const std::string& tag, const Position& position,
                       const Annotation* annotation, std::string& out);
// The tag has passed CheckTag(). `stream_id` is as in Position.
void AppendScalarEvent(const PlainScalar& scalar, uint64_t stream_id, std::string& out);
// Another writer's event, with a position of the data lane after it.
void AppendForeignEvent(std::string_view event, uint64_t stream_id, uint64_t sequence,
                        const Annotation* annotation, std::string& out);

}  // namespace summaryd
