#include "summaryd/store/event_encoder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "summaryd/store/framing.h"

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
  to.set_encoded_image_string(std::move(*from.mutable_png()));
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
  event.mutable_stream()->clear_address();
  event.mutable_stream()->clear_webhook();
  event.mutable_stream()->clear_config();
  AppendFrame(event, out);
}

void RecordEncoder::Append(v1::Record& record, const std::string& tag, const Position& position,
                           const Annotation* annotation, std::string& out) {
  if (record.has_scalar() && annotation == nullptr) {
    if (!scalar_event_.has_summary()) AddValue(scalar_event_, tag);
    tb::Summary::Value& value = *scalar_event_.mutable_summary()->mutable_value(0);
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(WithinFloat(record.scalar())));
    Stamp(record, position, scalar_event_);
    AppendFrame(scalar_event_, out);
    return;
  }
  tb::Event event;
  Stamp(record, position, event);
  if (record.has_scalar()) {
    AddValue(event, tag).set_simple_value(static_cast<float>(WithinFloat(record.scalar())));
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
