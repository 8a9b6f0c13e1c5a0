#include "summaryd/events/event_encoder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "runtime/base/limits.h"
#include "runtime/wire/raw_fields.h"
#include "summaryd/events/framing.h"
#include "summaryd/events/records.h"

namespace summaryd {
namespace {

// TensorBoard narrows to float32, where a large finite value would pass for an Inf and, as a
// histogram's edge, blank its card.
double WithinFloat(double value) {
  constexpr double kMax = std::numeric_limits<float>::max();
  return std::isfinite(value) ? std::clamp(value, -kMax, kMax) : value;
}

tb::Summary::Value& AddValue(tb::Event& event, const std::string& tag) {
  tb::Summary::Value& value = *event.mutable_summary()->add_value();
  value.set_tag(tag);
  return value;
}

void SetHistogram(v1::Histogram& from, tb::HistogramProto& to) {
  to.set_min(WithinFloat(from.min()));
  to.set_max(WithinFloat(from.max()));
  to.set_num(from.num());
  to.set_sum(from.sum());
  to.set_sum_squares(from.sum_squares());
  to.mutable_bucket()->Swap(from.mutable_bucket_counts());
  to.mutable_bucket_limit()->Swap(from.mutable_bucket_limits());
  for (double& limit : *to.mutable_bucket_limit()) limit = WithinFloat(limit);
}

void SetImage(v1::Image& from, tb::Summary::Image& to) {
  to.set_height(static_cast<int32_t>(from.height()));
  to.set_width(static_cast<int32_t>(from.width()));
  to.set_colorspace(static_cast<int32_t>(from.channels()));
  to.set_encoded_image_string(
      std::move(from.has_gif() ? *from.mutable_gif() : *from.mutable_png()));
}

void SetAudio(v1::Audio& from, tb::Summary::Audio& to) {
  to.set_sample_rate(from.sample_rate_hz());
  to.set_num_channels(from.channels());
  to.set_length_frames(static_cast<int64_t>(from.frames()));
  to.set_encoded_audio_string(std::move(*from.mutable_wav()));
  to.set_content_type("audio/wav");
}

template <typename Number>
void Unpack(const std::string& bytes, google::protobuf::RepeatedField<Number>& numbers) {
  numbers.Resize(static_cast<int>(bytes.size() / sizeof(Number)), 0);
  bytes.copy(reinterpret_cast<char*>(numbers.mutable_data()), bytes.size());
}

void SetTensor(v1::Tensor& from, tb::Summary::Value& to) {
  tb::SummaryMetadata& metadata = *to.mutable_metadata();
  metadata.mutable_plugin_data()->set_plugin_name(from.plugin());
  metadata.mutable_plugin_data()->set_content(from.plugin_content());
  metadata.set_display_name(from.display_name());
  metadata.set_data_class(static_cast<tb::SummaryMetadata::DataClass>(from.data_class()));
  if (from.dtype() == 0) return;
  tb::TensorProto& tensor = *to.mutable_tensor();
  tensor.set_dtype(static_cast<tb::TensorProto::DataType>(from.dtype()));
  tb::TensorProto::Shape& shape = *tensor.mutable_tensor_shape();
  for (const int64_t size : from.shape()) shape.add_dim()->set_size(size);
  tensor.mutable_string_val()->Swap(from.mutable_strings());
  if (tensor.dtype() == tb::TensorProto::DT_FLOAT) {
    Unpack(from.data(), *tensor.mutable_float_val());
  } else if (tensor.dtype() == tb::TensorProto::DT_DOUBLE) {
    Unpack(from.data(), *tensor.mutable_double_val());
  } else {
    tensor.set_tensor_content(std::move(*from.mutable_data()));
  }
}

void SetScalar(const v1::Record& from, tb::Summary::Value& to) {
  const auto value = static_cast<float>(WithinFloat(from.scalar()));
  if (!from.new_style()) return to.set_simple_value(value);
  to.mutable_metadata()->mutable_plugin_data()->set_plugin_name("scalars");
  to.mutable_tensor()->set_dtype(tb::TensorProto::DT_FLOAT);
  to.mutable_tensor()->add_float_val(value);
}

void SetGraph(v1::Graph& from, tb::Event& event) {
  if (from.has_graph_def()) return event.set_graph_def(std::move(*from.mutable_graph_def()));
  event.mutable_tagged_run_metadata()->set_tag("step1");
  event.mutable_tagged_run_metadata()->set_run_metadata(std::move(*from.mutable_run_metadata()));
}

void SetText(std::string text, tb::Summary::Value& value) {
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("text");
  tb::TensorProto& tensor = *value.mutable_tensor();
  tensor.set_dtype(tb::TensorProto::DT_STRING);
  tensor.mutable_tensor_shape()->add_dim()->set_size(1);
  tensor.add_string_val(std::move(text));
}

void Stamp(const v1::Record& record, const Position& position, tb::Event& event) {
  event.set_wall_time(record.wall_time_unix_seconds());
  event.set_step(record.step());
  event.set_stream_id(position.sequence == 0 ? 0 : position.stream_id);
  event.set_data_sequence(position.lane == v1::LANE_DATA ? position.sequence : 0);
  event.set_urgent_sequence(position.lane == v1::LANE_DATA ? 0 : position.sequence);
}

}  // namespace

void AppendVersionEvent(double unix_seconds, std::string& out) {
  tb::Event event;
  event.set_wall_time(unix_seconds);
  event.set_file_version("brain.Event:2");
  AppendFrame(event, out);
}

void AppendStartEvent(int64_t step, double unix_seconds, std::string& out) {
  tb::Event event;
  event.set_wall_time(unix_seconds);
  event.set_step(step);
  event.mutable_session_log()->set_status(tb::SessionLog::START);
  AppendFrame(event, out);
}

void AppendStreamEvent(const v1::StreamHeader& header, double unix_seconds, std::string& out) {
  tb::Event event;
  event.set_wall_time(unix_seconds);
  *event.mutable_stream() = header;
  KeepPublicFields(*event.mutable_stream());
  AppendFrame(event, out);
}

// The same bytes as the generated classes would give, in a fraction of the time.
void AppendScalarEvent(const PlainScalar& scalar, uint64_t stream_id, std::string& out) {
  using enum protozero::pbf_wire_type;
  using tb::Event;
  using Value = tb::Summary::Value;
  const auto delimited = [](size_t bytes) {
    return 1 + protozero::length_of_varint(bytes) + bytes;
  };
  const size_t value_bytes = delimited(scalar.tag.size()) + 1 + sizeof(float);
  std::array<char, kMaxTagBytes + 128> frame;
  char* const payload = frame.data() + kFrameHeaderBytes;
  char* at = PutFixed(payload, Event::kWallTimeFieldNumber, scalar.wall_time_unix_seconds);
  if (scalar.step != 0) at = PutVarint(at, Event::kStepFieldNumber, varint, scalar.step);
  at = PutVarint(at, Event::kSummaryFieldNumber, length_delimited, delimited(value_bytes));
  at = PutVarint(at, tb::Summary::kValueFieldNumber, length_delimited, value_bytes);
  at = PutVarint(at, Value::kTagFieldNumber, length_delimited, scalar.tag.size());
  at = std::ranges::copy(scalar.tag, at).out;
  at = PutFixed(at, Value::kSimpleValueFieldNumber, static_cast<float>(WithinFloat(scalar.value)));
  if (stream_id != 0) at = PutFixed(at, Event::kStreamIdFieldNumber, stream_id);
  at = PutVarint(at, Event::kDataSequenceFieldNumber, varint, scalar.sequence);
  out.append(frame.data(), SealFrame(frame.data(), at - payload));
}

// Two messages in a row parse as one.
void AppendForeignEvent(std::string_view event, uint64_t stream_id, uint64_t sequence,
                        const Annotation* annotation, std::string& out) {
  tb::Event stamp;
  stamp.set_stream_id(stream_id);
  stamp.set_data_sequence(sequence);
  if (annotation != nullptr) SetText(annotation->markdown, AddValue(stamp, annotation->tag));
  const size_t begin = out.size();
  out.append(kFrameHeaderBytes, '\0').append(event);
  stamp.AppendToString(&out);
  const size_t payload_bytes = out.size() - begin - kFrameHeaderBytes;
  out.append(sizeof(uint32_t), '\0');
  SealFrame(&out[begin], payload_bytes);
}

void AppendRecordEvent(v1::Record& record, const std::string& tag, const Position& position,
                       const Annotation* annotation, std::string& out) {
  tb::Event event;
  Stamp(record, position, event);
  if (record.has_scalar()) {
    SetScalar(record, AddValue(event, tag));
  } else if (record.has_audio()) {
    SetAudio(*record.mutable_audio(), *AddValue(event, tag).mutable_audio());
  } else if (record.has_tensor()) {
    SetTensor(*record.mutable_tensor(), AddValue(event, tag));
  } else if (record.has_graph()) {
    SetGraph(*record.mutable_graph(), event);
  } else if (record.has_histogram()) {
    SetHistogram(*record.mutable_histogram(), *AddValue(event, tag).mutable_histo());
  } else if (record.has_image()) {
    SetImage(*record.mutable_image(), *AddValue(event, tag).mutable_image());
  } else if (record.has_text()) {
    SetText(std::move(*record.mutable_text()), AddValue(event, tag));
  } else if (record.has_purge()) {
    event.mutable_session_log()->set_status(tb::SessionLog::START);
  } else {
    *event.mutable_fact() = record;
  }
  if (annotation != nullptr) SetText(annotation->markdown, AddValue(event, annotation->tag));
  AppendFrame(event, out);
}

}  // namespace summaryd
