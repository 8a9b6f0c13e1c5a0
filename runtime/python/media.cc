#include <algorithm>

#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/status.h"
#include "runtime/numerics/audio.h"
#include "runtime/numerics/pr_curve.h"
#include "runtime/python/binding.h"

namespace summaryd::python {
namespace {

const When kAtStepZero = {.step = 0, .wall_time_unix_seconds = std::nullopt};

std::vector<float> ToFloats(const TensorView& tensor) {
  std::vector<float> values;
  values.reserve(ElementCount(tensor));
  ForEachBlock(tensor,
               [&](auto block) { values.insert(values.end(), block.begin(), block.end()); });
  return values;
}

absl::Status Add(WriterCore& writer, std::string_view tag, const PluginTensor& tensor,
                 const When& when, const Reading& reading = {}) {
  return writer.Add(tag, reading, when,
                    [&](const Point& point) { return EncodeTensor(point, tensor); });
}

// Returns the height, the width, the channels, the pixels, and the stats of the original values.
std::tuple<int64_t, int64_t, int64_t, nb::bytes, Stats> Render(nb::handle tag, nb::handle pixels,
                                                               std::string_view format,
                                                               int64_t columns) {
  const Array array(tag, pixels);
  const auto layout = ImageLayout::Of(array.view(), format, std::max<int64_t>(columns, 1));
  if (!layout.ok()) RaiseIfError(About(ToTag(tag), layout.status()));
  Stats stats;
  const Image image = RunOn(array, [&](const TensorView&) { return layout->Render(stats); });
  return {image.height, image.width, image.channels,
          nb::bytes(image.pixels.data(), image.pixels.size()), stats};
}

void CheckImage(nb::handle tag, const std::vector<int64_t>& shape, std::string_view format) {
  TensorView view = {.data = nullptr, .type = DataType::kUint8, .dimensions = {}};
  for (const int64_t size : shape) view.dimensions.push_back({.size = size, .stride_bytes = 0});
  const absl::Status status = ImageLayout::Of(view, format).status();
  if (!status.ok()) RaiseIfError(About(ToTag(tag), status));
}

void AddImageFile(PythonWriter& writer, nb::handle tag, const nb::bytes& file,
                  const std::array<int64_t, 3>& shape, const Stats& stats, nb::handle step,
                  nb::handle walltime) {
  const Image image = {
      .height = shape[0], .width = shape[1], .channels = shape[2], .pixels = ToString(file)};
  const ImageFormat format =
      image.pixels.starts_with("GIF") ? ImageFormat::kGif : ImageFormat::kPng;
  RaiseIfError(
      writer.core->Add(ToTag(tag), Reading::Of(stats), ToWhen(tag, step, walltime),
                       [&](const Point& point) { return EncodeImage(point, image, format); }));
}

absl::Status AddSound(WriterCore& writer, std::string_view tag, const Audio& audio,
                      const Stats& stats, const When& when) {
  return writer.Add(tag, Reading::Of(stats), when, [&](const Point& point) {
    return audio.wav.empty() ? "" : EncodeAudio(point, audio);
  });
}

void AddAudio(PythonWriter& writer, nb::handle tag, nb::handle samples, uint32_t sample_rate_hz,
              nb::handle step, nb::handle walltime) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  RaiseIfError(RunOn(Array(tag, samples), [&](const TensorView& view) {
    Audio audio = {.wav = "",
                   .sample_rate_hz = static_cast<float>(sample_rate_hz),
                   .frames = static_cast<uint64_t>(ElementCount(view))};
    Stats stats;
    if (2 * audio.frames <= kMaxSummaryBytes) audio.wav = EncodeWav(view, sample_rate_hz, stats);
    return AddSound(*writer.core, name, audio, stats, when);
  }));
}

void AddWav(PythonWriter& writer, nb::handle tag, const nb::bytes& wav, float sample_rate_hz,
            uint32_t channels, uint64_t frames, nb::handle step, nb::handle walltime) {
  const Audio audio = {.wav = ToString(wav),
                       .sample_rate_hz = sample_rate_hz,
                       .channels = channels,
                       .frames = frames};
  RaiseIfError(AddSound(*writer.core, ToTag(tag), audio, {}, ToWhen(tag, step, walltime)));
}

void AddPrCurve(PythonWriter& writer, nb::handle tag, nb::handle labels, nb::handle predictions,
                nb::handle weights, uint32_t thresholds, nb::handle step, nb::handle walltime) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  const Array truth(tag, labels);
  const Array weight(tag, weights);
  RaiseIfError(RunOn(Array(tag, predictions), [&](const TensorView& view) {
    const int64_t count = ElementCount(view);
    if (ElementCount(truth.view()) != count || ElementCount(weight.view()) != count) {
      return About(name, Invalid("there are %d predictions, %d labels and %d weights", count,
                                 ElementCount(truth.view()), ElementCount(weight.view())));
    }
    const std::vector<float> rows = ComputePrCurve(truth.view(), view, weight.view(), thresholds);
    return Add(*writer.core, name, PrCurveTensor(rows, thresholds), when,
               Reading::Of(ComputeStats(view)));
  }));
}

void AddRawPrCurve(PythonWriter& writer, nb::handle tag, const std::vector<float>& rows,
                   uint32_t thresholds, nb::handle step, nb::handle walltime) {
  RaiseIfError(
      Add(*writer.core, ToTag(tag), PrCurveTensor(rows, thresholds), ToWhen(tag, step, walltime)));
}

// `parts` is the vertices, the faces and the colors, each of which may be None.
void AddMesh(PythonWriter& writer, nb::handle tag, const nb::tuple& parts,
             const std::string& json_config, nb::handle step, nb::handle walltime) {
  const std::string name(ToTag(tag));
  RaiseIfError(CheckTag(name));
  const When when = ToWhen(tag, step, walltime);
  uint32_t present = 0;
  for (size_t i = 0; i < 3; ++i) present |= parts[i].is_none() ? 0 : 2U << i;
  std::vector<std::pair<TaggedTensor, Reading>> tensors;
  for (size_t i = 0; i < 3; ++i) {
    if (parts[i].is_none()) continue;
    const Array array(tag, parts[i]);
    const TensorView& view = array.view();
    if (view.dimensions.size() != 3) {
      RaiseIfError(
          About(name, Invalid("a mesh's arrays are [batch, count, 3], not %s", ShapeOf(view))));
    }
    std::vector<int64_t> shape;
    std::ranges::transform(view.dimensions, std::back_inserter(shape), &Dimension::size);
    tensors.emplace_back(
        MeshTensor(name, static_cast<MeshPart>(i + 1), present, json_config, shape, ToFloats(view)),
        Reading::Of(ComputeStats(view)));
  }
  absl::Status status;
  for (const auto& [part, reading] : tensors)
    status.Update(Add(*writer.core, part.tag, part.tensor, when, reading));
  RaiseIfError(status);
}

// With no `subrun`, they go to the run itself.
void AddHparams(PythonWriter& writer, const std::string& subrun, const std::vector<Hparam>& hparams,
                const std::vector<std::string>& metrics, const std::vector<double>& values,
                int64_t step) {
  if (is_replaying) return;  // Open no sub-run.
  std::vector<WriterCore::TaggedScalar> scalars;
  for (size_t i = 0; i < metrics.size(); ++i) {
    RaiseIfError(CheckTag(metrics[i]));
    scalars.emplace_back(metrics[i], values.at(i));
  }
  absl::StatusOr<std::unique_ptr<WriterCore>> own =
      subrun.empty() ? nullptr : writer.core->OpenSubRun(subrun);
  RaiseIfError(own.status());
  WriterCore& target = *own ? **own : *writer.core;
  const When when = {.step = step, .wall_time_unix_seconds = std::nullopt};
  absl::Status status;
  for (const auto& [tag, tensor] : HparamsTensors(hparams, metrics))
    status.Update(Add(target, tag, tensor, when));
  status.Update(target.AddScalars(scalars, when));
  RaiseIfError(status);
}

void AddLayout(PythonWriter& writer, const std::vector<Category>& categories) {
  const TaggedTensor layout = LayoutTensor(categories);
  RaiseIfError(Add(*writer.core, layout.tag, layout.tensor, kAtStepZero));
}

void AddGraph(PythonWriter& writer, const nb::bytes& bytes, bool is_run_metadata) {
  RaiseIfError(writer.core->Add("graph", {}, kAtStepZero, [&](const Point& point) {
    return EncodeGraph(point, {bytes.c_str(), bytes.size()}, is_run_metadata);
  }));
}

// `metadata` is the plugin, its content, the display name and the data class.
void AddTensor(PythonWriter& writer, nb::handle tag,
               const std::tuple<std::string, nb::bytes, std::string, uint32_t>& metadata,
               uint32_t dtype, std::vector<int64_t> shape, const nb::bytes& data,
               const std::vector<nb::bytes>& strings, const Stats& stats, nb::handle step,
               nb::handle walltime) {
  PluginTensor tensor = {.plugin = std::get<0>(metadata),
                         .plugin_content = ToString(std::get<1>(metadata)),
                         .display_name = std::get<2>(metadata),
                         .data_class = std::get<3>(metadata),
                         .dtype = dtype,
                         .shape = std::move(shape),
                         .data = ToString(data),
                         .strings = {}};
  std::ranges::transform(strings, std::back_inserter(tensor.strings), ToString);
  RaiseIfError(
      Add(*writer.core, ToTag(tag), tensor, ToWhen(tag, step, walltime), Reading::Of(stats)));
}

}  // namespace

void DefineMedia(nb::module_& module) {
  DefineFunction(module, "render", Render);
  DefineFunction(module, "check_image", CheckImage);
  DefineFunction(module, "add_image_file", AddImageFile);
  DefineFunction(module, "add_audio", AddAudio);
  DefineFunction(module, "add_wav", AddWav);
  DefineFunction(module, "add_pr_curve", AddPrCurve);
  DefineFunction(module, "add_raw_pr_curve", AddRawPrCurve);
  DefineFunction(module, "add_mesh", AddMesh);
  DefineFunction(module, "add_hparams", AddHparams);
  DefineFunction(module, "add_layout", AddLayout);
  DefineFunction(module, "add_graph", AddGraph);
  DefineFunction(module, "add_tensor", AddTensor);
}

}  // namespace summaryd::python
