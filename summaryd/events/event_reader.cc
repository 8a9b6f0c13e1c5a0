#include "summaryd/events/event_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <protozero/pbf_reader.hpp>

#include "runtime/base/text.h"
#include "runtime/numerics/kernels.h"

namespace summaryd {
namespace {

using protozero::pbf_reader;
using enum protozero::pbf_wire_type;

constexpr uint32_t Key(uint32_t field, protozero::pbf_wire_type type = length_delimited) {
  return protozero::tag_and_type(field, type);
}

std::string_view TakeBytes(pbf_reader& reader) {
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

// The last such field of a message.
std::string_view BytesAt(std::string_view message, uint32_t field) {
  std::string_view found;
  for (pbf_reader reader(message.data(), message.size()); reader.next(field, length_delimited);)
    found = TakeBytes(reader);
  return found;
}

template <typename Number>
std::vector<Number> Unpack(std::string_view bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  bytes.copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(Number));
  return numbers;
}

// Other writers leave NaN and Inf out of the buckets, but include them in the min, the max and the
// sum.
void ReadHistogram(pbf_reader reader, EventValue& value) {
  using Proto = tb::HistogramProto;
  double num = 0;
  double sum = 0;
  double bucketed = 0;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case Key(Proto::kMinFieldNumber, fixed64): value.min = reader.get_double(); break;
      case Key(Proto::kMaxFieldNumber, fixed64): value.max = reader.get_double(); break;
      case Key(Proto::kNumFieldNumber, fixed64): num = reader.get_double(); break;
      case Key(Proto::kSumFieldNumber, fixed64): sum = reader.get_double(); break;
      case Key(Proto::kBucketFieldNumber):
        for (const double count : reader.get_packed_double()) bucketed += count;
        break;
      default: reader.skip();
    }
  }
  const auto whole = [](double count) {
    return count > 0 ? static_cast<uint64_t>(std::min(count, 1e18)) : 0;
  };
  Counts& counts = value.reading.counts;
  counts.pos_inf = CountsOf(value.max).pos_inf;
  counts.neg_inf = CountsOf(value.min).neg_inf;
  const bool has_nan = std::isnan(value.min) || std::isnan(value.max) ||
                       (std::isnan(sum) && counts.nonfinite() == 0);
  const uint64_t missing = whole(num - bucketed);
  const uint64_t more = missing - std::min(missing, counts.nonfinite());
  if (has_nan) {
    counts.nan = std::max<uint64_t>(more, 1);
  } else if (counts.nonfinite() > 0) {
    (counts.pos_inf > 0 ? counts.pos_inf : counts.neg_inf) += more;
  }
  counts.size = std::max(whole(num), counts.nonfinite());
  if (counts.size > 0 && counts.nonfinite() == 0)
    value.reading.value = std::max(-value.min, value.max);
}

struct Numbers {
  std::vector<double> values;
  bool rows_of_three = false;
};

// Returns the values of a tensor of floats, and none for any other type.
Numbers NumbersOf(pbf_reader reader) {
  using Proto = tb::TensorProto;
  constexpr uint32_t kBFloat16 = 14;
  constexpr uint32_t kHalf = 19;
  constexpr uint32_t kHalfValField = 13;
  Numbers numbers;
  std::vector<double>& values = numbers.values;
  uint64_t dtype = 0;
  std::string_view content;
  std::vector<uint16_t> halves;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case Key(Proto::kDtypeFieldNumber, varint): dtype = reader.get_uint64(); break;
      case Key(Proto::kTensorContentFieldNumber): content = TakeBytes(reader); break;
      case Key(Proto::kFloatValFieldNumber, fixed32): values.push_back(reader.get_float()); break;
      case Key(Proto::kDoubleValFieldNumber, fixed64): values.push_back(reader.get_double()); break;
      case Key(Proto::kFloatValFieldNumber):
        std::ranges::copy(Unpack<float>(TakeBytes(reader)), std::back_inserter(values));
        break;
      case Key(Proto::kDoubleValFieldNumber):
        std::ranges::copy(Unpack<double>(TakeBytes(reader)), std::back_inserter(values));
        break;
      case Key(kHalfValField):
        for (const uint32_t bits : reader.get_packed_uint32())
          halves.push_back(static_cast<uint16_t>(bits));
        break;
      case Key(Proto::kTensorShapeFieldNumber): {
        Proto::Shape shape;
        numbers.rows_of_three = shape.ParseFromString(reader.get_bytes()) &&
                                shape.dim_size() == 2 && shape.dim(1).size() == 3;
        break;
      }
      default: reader.skip();
    }
  }
  if (dtype == Proto::DT_DOUBLE && !content.empty()) values = Unpack<double>(content);
  std::vector<float> floats = Unpack<float>(dtype == Proto::DT_FLOAT ? content : "");
  if (dtype == kHalf || dtype == kBFloat16) {
    if (!content.empty()) halves = Unpack<uint16_t>(content);
    floats.resize(halves.size());
    (dtype == kHalf ? WidenFloat16 : WidenBFloat16)(halves, floats.data());
  }
  values.insert(values.end(), floats.begin(), floats.end());
  return numbers;
}

void ReadTensor(pbf_reader reader, EventValue& value) {
  Numbers numbers = NumbersOf(reader);
  std::vector<double>& values = numbers.values;
  if (values.size() == 1 && value.plugin != "tensor") {
    value.reading = Reading::Of(value.min = value.max = values[0]);
    return;
  }
  // A histogram's rows are two edges and a count, which is none of the values.
  if (numbers.rows_of_three && value.plugin.value_or("histograms") == "histograms") {
    for (size_t i = 2; i < values.size(); i += 3) {
      if (std::isfinite(values[i])) values[i] = values[i - 1];
    }
  }
  Stats stats;
  Accumulate(values, stats);
  stats.counts.size = values.size();
  value.reading = Reading::Of(stats);
  value.min = stats.min;
  value.max = stats.max;
}

bool ReadValue(std::string_view encoded, Event& event) {
  using Proto = tb::Summary::Value;
  using enum EventValue::Kind;
  constexpr uint32_t kNodeNameField = 7;
  pbf_reader reader(encoded.data(), encoded.size());
  EventValue& value = event.values.emplace_back();
  value.encoded = encoded;
  std::string_view node_name;
  std::optional<pbf_reader> tensor;
  while (reader.next()) {
    for (const auto kind : {kScalar, kImage, kHistogram, kAudio, kTensor}) {
      if (reader.tag() == static_cast<uint32_t>(kind)) value.kind = kind;
    }
    switch (reader.tag_and_type()) {
      case Key(Proto::kTagFieldNumber): value.tag = TakeBytes(reader); break;
      case Key(kNodeNameField): node_name = TakeBytes(reader); break;
      case Key(Proto::kSimpleValueFieldNumber, fixed32):
        value.reading = Reading::Of(value.min = value.max = reader.get_float());
        break;
      case Key(Proto::kHistoFieldNumber): ReadHistogram(reader.get_message(), value); break;
      case Key(Proto::kTensorFieldNumber): tensor = reader.get_message(); break;
      case Key(Proto::kMetadataFieldNumber):
        value.plugin =
            BytesAt(BytesAt(TakeBytes(reader), tb::SummaryMetadata::kPluginDataFieldNumber),
                    tb::SummaryMetadata::PluginData::kPluginNameFieldNumber);
        break;
      default: reader.skip();
    }
  }
  if (value.tag.empty()) value.tag = node_name;
  if (!IsUtf8(value.tag)) return false;
  if (tensor) ReadTensor(*tensor, value);
  return true;
}

}  // namespace

std::optional<tb::Summary::Value> EventValue::Whole() const {
  tb::Summary::Value value;
  if (!value.ParseFromArray(encoded.data(), static_cast<int>(encoded.size()))) return std::nullopt;
  return value;
}

bool IsCheckedPlugin(std::string_view plugin) {
  return plugin.empty() || plugin == "scalars" || plugin == "histograms" || plugin == "tensor";
}

Reading ReadingOf(const v1::Tensor& tensor) {
  tb::TensorProto proto;
  proto.set_dtype(static_cast<tb::TensorProto::DataType>(tensor.dtype()));
  for (const int64_t size : tensor.shape()) proto.mutable_tensor_shape()->add_dim()->set_size(size);
  proto.set_tensor_content(tensor.data());
  const std::string bytes = proto.SerializeAsString();
  EventValue value;
  value.plugin = tensor.plugin();
  ReadTensor(pbf_reader(bytes), value);
  return value.reading;
}

bool ParseEvent(std::string_view payload, Event& event) {
  using Proto = tb::Event;
  std::vector<EventValue> values = std::move(event.values);
  values.clear();
  event = {};
  event.values = std::move(values);
  event.stock = payload;
  try {
    pbf_reader reader(payload.data(), payload.size());
    for (size_t left = payload.size(); reader.next(); left = reader.length()) {
      if (reader.tag() >= Proto::kStreamIdFieldNumber)
        event.stock = event.stock.substr(0, payload.size() - left);
      switch (reader.tag_and_type()) {
        case Key(Proto::kWallTimeFieldNumber, fixed64):
          event.wall_time_unix_seconds = reader.get_double();
          break;
        case Key(Proto::kStepFieldNumber, varint): event.step = reader.get_int64(); break;
        case Key(Proto::kFactFieldNumber): event.fact = TakeBytes(reader); break;
        case Key(Proto::kStreamFieldNumber): event.stream = TakeBytes(reader); break;
        case Key(Proto::kStreamIdFieldNumber, fixed64):
          event.stream_id = reader.get_fixed64();
          break;
        case Key(Proto::kDataSequenceFieldNumber, varint):
          event.data_sequence = reader.get_uint64();
          break;
        case Key(Proto::kUrgentSequenceFieldNumber, varint):
          event.urgent_sequence = reader.get_uint64();
          break;
        case Key(Proto::kSummaryFieldNumber):
          event.has_summary = true;
          for (pbf_reader summary = reader.get_message();
               summary.next(tb::Summary::kValueFieldNumber, length_delimited);) {
            if (!ReadValue(TakeBytes(summary), event)) return false;
          }
          break;
        default:
          event.is_version |= reader.tag() == Proto::kFileVersionFieldNumber;
          event.has_graph |= reader.tag() == Proto::kGraphDefFieldNumber ||
                             reader.tag() == Proto::kTaggedRunMetadataFieldNumber;
          event.has_session_log |= reader.tag() == Proto::kSessionLogFieldNumber;
          reader.skip();
      }
    }
  } catch (const protozero::exception&) {
    return false;
  }
  return std::isfinite(event.wall_time_unix_seconds);
}

void EventsOfFrames::operator()(std::string_view payload, uint64_t begin, uint64_t end) const {
  if (ParseEvent(payload, event_)) {
    on_event_(event_, begin, end);
  } else if (on_damage_) {
    (*on_damage_)(begin, "a record is no valid event");
  }
}

}  // namespace summaryd
