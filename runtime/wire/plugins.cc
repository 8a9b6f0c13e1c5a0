// The field numbers are those of each plugin's .proto in TensorBoard. Tests compare the results
// with PyTorch's.
#include "runtime/wire/plugins.h"

#include <array>
#include <protozero/pbf_writer.hpp>

namespace summaryd {
namespace {

using protozero::pbf_writer;

constexpr uint32_t kDtFloat = 1;
constexpr uint32_t kDtString = 7;

// Unlike a nested pbf_writer, a message that is built this way is kept when it is empty.
template <typename Fill>
std::string Message(const Fill& fill) {
  std::string bytes;
  pbf_writer message(bytes);
  fill(message);
  return bytes;
}

std::string Holding(uint32_t field, const std::string& bytes) {
  return Message([&](pbf_writer& message) { message.add_bytes(field, bytes); });
}

PluginTensor Floats(const char* plugin, std::vector<int64_t> shape, std::span<const float> values) {
  PluginTensor tensor;
  tensor.plugin = plugin;
  tensor.dtype = kDtFloat;
  tensor.shape = std::move(shape);
  tensor.data.assign(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return tensor;
}

// A google.protobuf.Value.
std::string ValueOf(const HparamValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return Holding(3, *text);
  return Message([&](pbf_writer& message) { message.add_double(2, std::get<double>(value)); });
}

std::string InfoOf(const Hparam& hparam) {
  return Message([&](pbf_writer& info) {
    const auto& [name, value, domain] = hparam;
    info.add_string(1, name);
    info.add_enum(4, std::holds_alternative<double>(value) ? 3 : 1);  // FLOAT64 or STRING
    if (!domain) return;
    std::string list;
    for (const HparamValue& choice : *domain) list += Holding(1, ValueOf(choice));
    info.add_message(5, list);
  });
}

std::string ChartOf(const Chart& chart) {
  const auto& [title, is_margin, tags] = chart;
  std::string fields;
  for (uint32_t i = 0; i < tags.size(); ++i) fields += Holding(is_margin ? i + 1 : 1, tags[i]);
  return Holding(1, title) + (is_margin ? Holding(3, Holding(1, fields)) : Holding(2, fields));
}

}  // namespace

PluginTensor PrCurveTensor(std::span<const float> rows, uint32_t thresholds) {
  PluginTensor tensor = Floats("pr_curves", {6, std::ssize(rows) / 6}, rows);
  tensor.plugin_content = Message([&](pbf_writer& data) { data.add_uint32(2, thresholds); });
  return tensor;
}

TaggedTensor MeshTensor(const std::string& name, MeshPart part, uint32_t parts,
                        const std::string& json_config, std::vector<int64_t> shape,
                        std::span<const float> values) {
  const std::string tag =
      name + std::array{"", "_VERTEX", "_FACE", "_COLOR"}[static_cast<size_t>(part)];
  PluginTensor tensor = Floats("mesh", std::move(shape), values);
  tensor.display_name = tag;
  tensor.plugin_content = Message([&](pbf_writer& data) {
    data.add_string(2, name);
    data.add_enum(3, static_cast<int32_t>(part));
    data.add_string(5, json_config);
    data.add_packed_int64(6, tensor.shape.begin(), tensor.shape.end());
    data.add_uint32(7, parts);
  });
  return {.tag = tag, .tensor = std::move(tensor)};
}

std::vector<TaggedTensor> HparamsTensors(std::span<const Hparam> hparams,
                                         std::span<const std::string> metrics) {
  std::string experiment;
  std::string start;
  for (const Hparam& hparam : hparams) {
    experiment += Holding(4, InfoOf(hparam));
    start += Holding(1, Holding(1, std::get<0>(hparam)) + Holding(2, ValueOf(std::get<1>(hparam))));
  }
  for (const std::string& tag : metrics) experiment += Holding(5, Holding(1, Holding(2, tag)));
  const std::string success = Message([](pbf_writer& end) { end.add_enum(1, 1); });
  const auto tagged = [](const char* tag, uint32_t field, const std::string& content) {
    TaggedTensor result = {.tag = tag, .tensor = {}};
    result.tensor.plugin = "hparams";
    result.tensor.plugin_content = Holding(field, content);
    return result;
  };
  return {tagged("_hparams_/experiment", 2, experiment),
          tagged("_hparams_/session_start_info", 3, start),
          tagged("_hparams_/session_end_info", 4, success)};
}

TaggedTensor LayoutTensor(std::span<const Category> categories) {
  std::string layout;
  for (const auto& [title, charts] : categories) {
    std::string category = Holding(1, title);
    for (const Chart& chart : charts) category += Holding(2, ChartOf(chart));
    layout += Holding(2, category);
  }
  TaggedTensor result = {.tag = "custom_scalars__config__", .tensor = {}};
  result.tensor.plugin = "custom_scalars";
  result.tensor.dtype = kDtString;
  result.tensor.strings = {layout};
  return result;
}

}  // namespace summaryd
