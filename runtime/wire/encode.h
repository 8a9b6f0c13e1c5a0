// Encodes the messages of proto/summaryd/v1/records.proto without libprotobuf, which must stay
// out of training processes. Tests parse the results with the generated classes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/findings/tracker.h"
#include "runtime/numerics/histogram.h"
#include "runtime/numerics/image.h"
#include "runtime/wire/plugins.h"
#include "runtime/wire/stream_header.h"

namespace summaryd {

// The fields that every record has.
struct Point {
  std::string_view tag;
  int64_t step = 0;
  double wall_time_unix_seconds = 0;
};

// What Image::pixels holds.
enum class ImageFormat : uint8_t { kPixels, kPng, kGif };

// As summaryd.v1.Audio.
struct Audio {
  std::string wav;
  float sample_rate_hz = 0;
  uint32_t channels = 1;
  uint64_t frames = 0;
};

// Writes a scalar's record, of at most this many bytes more than its tag, and returns its end.
inline constexpr size_t kScalarOverheadBytes = 40;
char* PutScalar(const Point& point, double value, char* out);

// All of an image's record but its last `bytes`, which are the pixels or the file.
std::string EncodeImagePrefix(const Point& point, const Image& shape, size_t bytes,
                              ImageFormat format = ImageFormat::kPixels);

// Each returns a summaryd.v1.Record with no sequence number. Tags and texts must be UTF-8.
std::string EncodeScalar(const Point& point, double value, bool new_style = false);
std::string EncodeHistogram(const Point& point, const Histogram& histogram);
std::string EncodeImage(const Point& point, const Image& image,
                        ImageFormat format = ImageFormat::kPixels);
std::string EncodeAudio(const Point& point, const Audio& audio);
std::string EncodeTensor(const Point& point, const PluginTensor& tensor);
std::string EncodeGraph(const Point& point, std::string_view bytes, bool is_run_metadata);
std::string EncodeText(const Point& point, std::string_view text);
std::string EncodePurge(const Point& point);
// A gap in place of a summary that cannot be stored.
std::string EncodeRefusal(const Point& point, std::string_view reason);
std::string EncodeFinding(const Point& point, const Finding& finding);
std::string EncodeMagnitudes(const Magnitudes& row, double unix_seconds);

// A summaryd.v1.Exit for a failure, of at most 1,010 bytes. Takes any bytes, and masks the secrets
// in `message`.
std::string EncodeFailure(std::string_view type, std::string_view message, std::string_view source);
// An Exit that is normal, and cut short.
std::string EncodeEarlyEnd();
// The same, after that signal from a scheduler.
std::string EncodePreemption(uint32_t notice_signal);
// An Exit that is normal, of a process whose exit status is not known yet.
std::string EncodeEndBeforeStatus();
// Sets the attempt of an Exit.
std::string WithAttempt(std::string exit, uint32_t attempt);

std::string EncodeStreamHeader(const StreamHeader& header);

}  // namespace summaryd
