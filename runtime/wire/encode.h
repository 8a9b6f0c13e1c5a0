// Encodes the messages of proto/summaryd/v1/records.proto without libprotobuf, which must stay
// out of training processes. Tests parse the results with the generated classes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/base/limits.h"
#include "runtime/findings/tracker.h"
#include "runtime/numerics/histogram.h"
#include "runtime/numerics/image.h"
#include "runtime/wire/stream_header.h"

namespace summaryd {

// The fields that every record has.
struct Point {
  std::string_view tag;
  int64_t step = 0;
  double wall_time_unix_seconds = 0;
};

// Room for a scalar record with the longest tag.
using ScalarBuffer = std::array<char, kMaxTagBytes + 40>;

// Each returns a summaryd.v1.Record with no sequence number. Tags and texts must be UTF-8.
std::string_view EncodeScalar(const Point& point, double value, ScalarBuffer& buffer);
std::string EncodeHistogram(const Point& point, const Histogram& histogram);
std::string EncodeImage(const Point& point, const Image& image);
std::string EncodeText(const Point& point, std::string_view text);
std::string EncodePurge(const Point& point);
// A gap in place of a summary that cannot be stored.
std::string EncodeRefusal(const Point& point, std::string_view reason);
std::string EncodeFinding(const Point& point, const Finding& finding);

// A summaryd.v1.Exit for an uncaught exception, of at most 1,000 bytes. Takes any bytes.
std::string EncodeFailure(std::string_view type, std::string_view message, std::string_view source);

std::string EncodeStreamHeader(const StreamHeader& header);

}  // namespace summaryd
