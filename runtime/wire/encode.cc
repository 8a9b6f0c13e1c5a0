#include "runtime/wire/encode.h"

#include <protozero/pbf_writer.hpp>

#include "runtime/base/secrets.h"
#include "runtime/base/text.h"
#include "runtime/wire/raw_fields.h"

namespace summaryd {
namespace {

using protozero::pbf_wire_type;
using protozero::pbf_writer;

// Field numbers of summaryd.v1.Record. Smaller messages have their numbers where they are written.
constexpr uint32_t kTag = 1;
constexpr uint32_t kStep = 2;
constexpr uint32_t kWallTime = 3;
constexpr uint32_t kScalar = 5;
constexpr uint32_t kHistogram = 6;
constexpr uint32_t kImage = 7;
constexpr uint32_t kText = 8;
constexpr uint32_t kPurge = 9;
constexpr uint32_t kFinding = 10;
constexpr uint32_t kGap = 11;
constexpr uint32_t kAudio = 13;
constexpr uint32_t kTensor = 14;
constexpr uint32_t kGraph = 15;
constexpr uint32_t kNewStyle = 16;
constexpr uint32_t kMagnitudes = 17;

void AddBytes(pbf_writer& message, uint32_t field, std::string_view bytes) {
  if (!bytes.empty()) message.add_bytes(field, bytes.data(), bytes.size());
}

void AddSamples(pbf_writer& message, uint32_t field, const std::vector<Sample>& samples) {
  for (const Sample& sample : samples) {
    pbf_writer entry(message, field);
    entry.add_int64(1, sample.step);
    entry.add_double(2, sample.value);
  }
}

void AddGrowth(pbf_writer message, const Growth& growth) {
  AddBytes(message, 1, growth.name);
  message.add_enum(2, static_cast<int32_t>(growth.subject));
  AddSamples(message, 3, growth.recent);
}

void AddWatched(pbf_writer message, const Watched& watched) {
  message.add_enum(1, static_cast<int32_t>(watched.phase));
  message.add_enum(2, static_cast<int32_t>(watched.subject));
  AddBytes(message, 3, watched.dtype);
  message.add_packed_int64(4, watched.shape.begin(), watched.shape.end());
  AddBytes(message, 5, watched.op);
  AddBytes(message, 6, watched.source);
  message.add_bool(7, watched.made);
  message.add_bool(8, watched.uncounted);
  AddBytes(message, 9, watched.evidence);
  for (const Growth& growth : watched.lead_up) AddGrowth(pbf_writer(message, 10), growth);
  message.add_uint64(11, watched.order);
  message.add_bool(12, watched.exchanged);
  message.add_bool(13, watched.with_loss);
  AddBytes(message, 14, watched.facts);
  message.add_enum(15, static_cast<int32_t>(watched.fault));
  AddBytes(message, 16, watched.code);
  if (watched.batch) message.add_uint32(17, *watched.batch);
  message.add_enum(18, static_cast<int32_t>(watched.replay));
  AddBytes(message, 19, watched.note);
  if (watched.evaluating) message.add_bool(20, true);
  if (watched.is_data) message.add_bool(21, true);
  if (watched.sample) message.add_uint64(22, *watched.sample);
  AddBytes(message, 23, watched.framework);
  if (watched.by_flags) message.add_bool(24, true);
  for (const Frame& frame : watched.stack) {
    pbf_writer entry(message, 25);
    AddBytes(entry, 1, frame.path);
    entry.add_uint32(2, frame.line);
    AddBytes(entry, 3, frame.function);
  }
  if (watched.divergence) AddGrowth(pbf_writer(message, 26), *watched.divergence);
  if (watched.was_steady) message.add_bool(27, true);
  if (watched.learning_rate != 0) message.add_double(28, watched.learning_rate);
}

// Writes the common fields; `add_kind` adds the rest.
template <typename AddKind>
std::string EncodeRecord(const Point& point, size_t expected_bytes, const AddKind& add_kind) {
  std::string bytes;
  bytes.reserve(point.tag.size() + expected_bytes + 128);
  pbf_writer record(bytes);
  AddBytes(record, kTag, point.tag);
  record.add_int64(kStep, point.step);
  record.add_double(kWallTime, point.wall_time_unix_seconds);
  add_kind(record);
  return bytes;
}

}  // namespace

// This is the hot path, so it allocates nothing. The caller has checked the buffer's size.
char* PutScalar(const Point& point, double value, char* out) {
  out = PutVarint(out, kTag, pbf_wire_type::length_delimited, point.tag.size());
  out = std::ranges::copy(point.tag, out).out;
  out = PutVarint(out, kStep, pbf_wire_type::varint, static_cast<uint64_t>(point.step));
  out = PutFixed(out, kWallTime, point.wall_time_unix_seconds);
  return PutFixed(out, kScalar, value);
}

std::string EncodeScalar(const Point& point, double value, bool new_style) {
  return EncodeRecord(point, 0, [&](pbf_writer& record) {
    record.add_double(kScalar, value);
    if (new_style) record.add_bool(kNewStyle, true);
  });
}

std::string EncodeHistogram(const Point& point, const Histogram& histogram) {
  return EncodeRecord(point, 16 * histogram.limits.size(), [&](pbf_writer& record) {
    pbf_writer message(record, kHistogram);
    message.add_double(1, histogram.stats.min);
    message.add_double(2, histogram.stats.max);
    message.add_double(3, static_cast<double>(histogram.stats.counts.finite()));
    message.add_double(4, histogram.stats.sum);
    message.add_double(5, histogram.stats.sum_squares);
    message.add_packed_double(6, histogram.limits.begin(), histogram.limits.end());
    message.add_packed_double(7, histogram.counts.begin(), histogram.counts.end());
    if (histogram.raw) message.add_bool(9, true);
  });
}

std::string EncodeImagePrefix(const Point& point, const Image& shape, size_t bytes,
                              ImageFormat format) {
  std::array<char, 64> fields;
  char* out = PutVarint(fields.data(), 1, pbf_wire_type::varint, shape.height);
  out = PutVarint(out, 2, pbf_wire_type::varint, shape.width);
  out = PutVarint(out, 3, pbf_wire_type::varint, shape.channels);
  out = PutVarint(out, std::array{5, 4, 7}[static_cast<size_t>(format)],
                  pbf_wire_type::length_delimited, bytes);
  std::array<char, 16> key;
  char* const key_end =
      PutVarint(key.data(), kImage, pbf_wire_type::length_delimited, out - fields.data() + bytes);
  return EncodeRecord(point, 0, [](pbf_writer&) {})
      .append(key.data(), key_end)
      .append(fields.data(), out);
}

std::string EncodeImage(const Point& point, const Image& image, ImageFormat format) {
  return EncodeImagePrefix(point, image, image.pixels.size(), format) + image.pixels;
}

std::string EncodeAudio(const Point& point, const Audio& audio) {
  return EncodeRecord(point, audio.wav.size(), [&](pbf_writer& record) {
    pbf_writer message(record, kAudio);
    AddBytes(message, 1, audio.wav);
    message.add_float(2, audio.sample_rate_hz);
    message.add_uint32(3, audio.channels);
    message.add_uint64(4, audio.frames);
  });
}

std::string EncodeTensor(const Point& point, const PluginTensor& tensor) {
  return EncodeRecord(point, tensor.data.size(), [&](pbf_writer& record) {
    pbf_writer message(record, kTensor);
    AddBytes(message, 1, tensor.plugin);
    AddBytes(message, 2, tensor.plugin_content);
    AddBytes(message, 3, tensor.display_name);
    message.add_uint32(4, tensor.data_class);
    message.add_uint32(5, tensor.dtype);
    message.add_packed_int64(6, tensor.shape.begin(), tensor.shape.end());
    AddBytes(message, 7, tensor.data);
    for (const std::string& text : tensor.strings) message.add_bytes(8, text);
  });
}

std::string EncodeGraph(const Point& point, std::string_view bytes, bool is_run_metadata) {
  return EncodeRecord(point, bytes.size(), [&](pbf_writer& record) {
    pbf_writer(record, kGraph).add_bytes(is_run_metadata ? 2 : 1, std::string(bytes));
  });
}

std::string EncodeText(const Point& point, std::string_view text) {
  return EncodeRecord(point, text.size(), [&](pbf_writer& record) {
    record.add_string(kText, text.empty() ? "" : text.data(), text.size());
  });
}

std::string EncodePurge(const Point& point) {
  return EncodeRecord(point, 0, [](pbf_writer& record) { record.add_message(kPurge, "", 0); });
}

std::string EncodeRefusal(const Point& point, std::string_view reason) {
  return EncodeRecord(point, reason.size(), [&](pbf_writer& record) {
    pbf_writer message(record, kGap);
    message.add_enum(2, 3);  // CAUSE_REFUSED
    AddBytes(message, 3, reason);
  });
}

std::string EncodeFinding(const Point& point, const Finding& finding) {
  return EncodeRecord(point, 0, [&](pbf_writer& record) {
    pbf_writer message(record, kFinding);
    if (!finding.recovered && finding.counts.nonfinite() > 0) {
      pbf_writer counts(message, 1);
      counts.add_uint64(1, finding.counts.nan);
      counts.add_uint64(2, finding.counts.pos_inf);
      counts.add_uint64(3, finding.counts.neg_inf);
      counts.add_uint64(4, finding.counts.size);
    }
    message.add_uint64(2, finding.occurrences);
    message.add_bool(3, finding.inf_from_start);
    message.add_bool(4, finding.recovered);
    for (const Streak& streak : finding.streaks) {
      if (streak.length == 0) {
        message.add_message(6, "", 0);
        continue;
      }
      pbf_writer entry(message, 6);
      entry.add_uint64(1, streak.length);
      entry.add_int64(2, streak.start_step);
      entry.add_double(3, streak.start_unix_seconds);
      entry.add_uint64(4, streak.start_order);
    }
    message.add_double(7, finding.finite_unix_seconds);
    AddSamples(message, 8, finding.recent);
    message.add_bool(9, finding.receded);
    message.add_enum(10, static_cast<int32_t>(finding.harm));
    if (finding.watched) AddWatched(pbf_writer(message, 11), *finding.watched);
    message.add_uint32(13, finding.attempt);
    message.add_bool(14, finding.under_watch);
    if (finding.without_scaler) message.add_bool(15, true);
    if (finding.spike) {
      pbf_writer spike(message, 16);
      spike.add_double(1, finding.spike->value);
      spike.add_double(2, finding.spike->usual);
    }
    if (finding.skips.total() > 0) {
      pbf_writer skips(message, 17);
      skips.add_uint64(1, finding.skips.for_damage);
      skips.add_uint64(2, finding.skips.for_spikes);
      if (finding.skips.of_updates > 0) skips.add_uint32(3, finding.skips.of_updates);
    }
    if (finding.unchecked) {
      pbf_writer unchecked(message, 18);
      unchecked.add_string(1, finding.unchecked->what);
      AddBytes(unchecked, 2, finding.unchecked->why);
    }
    if (finding.watch != 0) message.add_uint32(19, finding.watch);
    if (finding.custom) {
      pbf_writer custom(message, 20);
      custom.add_string(1, finding.custom->text);
      custom.add_uint32(2, finding.custom->severity);
    }
    if (finding.restarted) message.add_bool(21, true);
    AddBytes(message, 22, finding.prompted_by);
    pbf_writer timing(message, 12);
    timing.add_uint64(1, finding.timing.order);
    timing.add_uint64(2, finding.timing.finite_after_order);
    timing.add_double(3, finding.timing.finite_after_unix_seconds);
  });
}

std::string EncodeMagnitudes(const Magnitudes& row, double unix_seconds) {
  const Point point = {.tag = "", .step = row.step, .wall_time_unix_seconds = unix_seconds};
  return EncodeRecord(point, sizeof(float) * row.values.size(), [&](pbf_writer& record) {
    pbf_writer message(record, kMagnitudes);
    message.add_fixed64(1, row.watch_id);
    for (const auto& [name, subject] : row.places) {
      pbf_writer place(message, 2);
      AddBytes(place, 1, name);
      place.add_enum(2, static_cast<int32_t>(subject));
    }
    message.add_packed_float(3, row.values.begin(), row.values.end());
  });
}

std::string EncodeFailure(std::string_view type, std::string_view message,
                          std::string_view source) {
  std::string bytes;
  pbf_writer exit(bytes);
  exit.add_enum(1, 1);  // KIND_FAILED
  AddBytes(exit, 2, RepairUtf8(MaskOwnSecrets(type), 150));
  AddBytes(exit, 3, RepairUtf8(MaskOwnSecrets(message), 450));
  AddBytes(exit, 4, RepairUtf8(MaskOwnSecrets(source), 380));
  return bytes;
}

std::string EncodeEarlyEnd() {
  std::string bytes;
  pbf_writer(bytes).add_bool(6, true);
  return bytes;
}

std::string EncodePreemption(uint32_t notice_signal) {
  std::string bytes = EncodeEarlyEnd();
  pbf_writer(bytes).add_uint32(7, notice_signal);
  return bytes;
}

std::string EncodeEndBeforeStatus() {
  std::string bytes;
  pbf_writer(bytes).add_bool(9, true);
  return bytes;
}

std::string WithAttempt(std::string exit, uint32_t attempt) {
  pbf_writer(exit).add_uint32(5, attempt);
  return exit;
}

std::string EncodeStreamHeader(const StreamHeader& header) {
  std::string bytes;
  pbf_writer message(bytes);
  message.add_fixed64(1, header.stream_id);
  message.add_fixed64(2, header.job_id);
  message.add_fixed64(3, header.attempt_id);
  message.add_double(4, header.started_unix_seconds);
  AddBytes(message, 5, header.run);
  message.add_bool(6, header.explicit_run);
  message.add_uint32(7, header.rank);
  AddBytes(message, 8, header.log_dir);
  AddBytes(message, 9, header.user);
  AddBytes(message, 10, header.host);
  message.add_uint32(11, header.pid);
  AddBytes(message, 12, header.filename_suffix);
  AddBytes(message, 13, header.address);
  AddBytes(message, 14, header.webhook);
  message.add_double(15, header.opened_unix_seconds);
  AddBytes(message, 16, header.config);
  AddBytes(message, 17, header.subrun);
  AddBytes(message, 18, header.credentials);
  message.add_bool(19, header.has_ranks);
  AddBytes(message, 23, header.scheduler_job);
  if (header.scheduler_restarts != 0) message.add_uint32(24, header.scheduler_restarts);
  return bytes;
}

}  // namespace summaryd
