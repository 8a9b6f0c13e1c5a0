// What TensorBoard's smaller plugins expect to find, in the forms that PyTorch writes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace summaryd {

// As summaryd.v1.Tensor.
struct PluginTensor {
  std::string plugin;
  std::string plugin_content;
  std::string display_name;
  uint32_t data_class = 0;
  uint32_t dtype = 0;
  std::vector<int64_t> shape;
  std::string data;
  std::vector<std::string> strings;
};

struct TaggedTensor {
  std::string tag;
  PluginTensor tensor;
};

// `rows` is as ComputePrCurve() gives it.
PluginTensor PrCurveTensor(std::span<const float> rows, uint32_t thresholds);

enum class MeshPart : uint8_t { kVertex = 1, kFace, kColor };
// `parts` has bit N set for each MeshPart N that the mesh has.
TaggedTensor MeshTensor(const std::string& name, MeshPart part, uint32_t parts,
                        const std::string& json_config, std::vector<int64_t> shape,
                        std::span<const float> values);

using HparamValue = std::variant<double, std::string>;
// A name, its value, and the values that it may take if they are known.
using Hparam = std::tuple<std::string, HparamValue, std::optional<std::vector<HparamValue>>>;
// The experiment, and the start and end of its one session.
std::vector<TaggedTensor> HparamsTensors(std::span<const Hparam> hparams,
                                         std::span<const std::string> metrics);

// A title, whether it is a margin chart, and its tags. A margin's are value, lower and upper.
using Chart = std::tuple<std::string, bool, std::vector<std::string>>;
using Category = std::pair<std::string, std::vector<Chart>>;
TaggedTensor LayoutTensor(std::span<const Category> categories);

}  // namespace summaryd
