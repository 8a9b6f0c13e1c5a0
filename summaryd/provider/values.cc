#include "summaryd/provider/values.h"

#include <algorithm>

namespace summaryd {
namespace {

using Metadata = tb::SummaryMetadata;

Metadata::DataClass ClassOf(const std::string& plugin) {
  if (plugin == "scalars") return Metadata::DATA_CLASS_SCALAR;
  for (const char* name :
       {"custom_scalars", "histograms", "hparams", "mesh", "pr_curves", "text"}) {
    if (plugin == name) return Metadata::DATA_CLASS_TENSOR;
  }
  for (const char* name :
       {"audio", "graph_keras_model", "graph_run_metadata", "graph_run_metadata_graph",
        "graph_tagged_run_metadata", "graphs", "images"}) {
    if (plugin == name) return Metadata::DATA_CLASS_BLOB_SEQUENCE;
  }
  return Metadata::DATA_CLASS_UNKNOWN;
}

// Rows of two edges and a count. Empty buckets at both ends are left out, since their edges lie
// beyond the minimum and the maximum, which take the place of the outer edges.
tb::TensorProto RowsOf(const tb::HistogramProto& histogram) {
  int begin = 0;
  int end = std::min(histogram.bucket_size(), histogram.bucket_limit_size() + 1);
  while (begin < end && !(histogram.bucket(begin) > 0)) ++begin;
  while (begin < end && !(histogram.bucket(end - 1) > 0)) --end;
  tb::TensorProto tensor;
  tensor.set_dtype(tb::TensorProto::DT_DOUBLE);
  tensor.mutable_tensor_shape()->add_dim()->set_size(end - begin);
  tensor.mutable_tensor_shape()->add_dim()->set_size(3);
  for (int i = begin; i < end; ++i) {
    tensor.add_double_val(i == begin ? histogram.min() : histogram.bucket_limit(i - 1));
    tensor.add_double_val(i == end - 1 ? histogram.max() : histogram.bucket_limit(i));
    tensor.add_double_val(histogram.bucket(i));
  }
  return tensor;
}

}  // namespace

std::optional<tb::Summary::Value> ValueAt(const Event& event, size_t index) {
  if (index < event.values.size()) return event.values[index].Whole();
  tb::Event whole;
  if (!event.has_graph || index > 0 ||
      !whole.ParseFromArray(event.stock.data(), static_cast<int>(event.stock.size())))
    return std::nullopt;
  const bool is_graph = !whole.has_tagged_run_metadata();
  tb::Summary::Value value;
  value.set_tag(is_graph ? "__run_graph__" : whole.tagged_run_metadata().tag());
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name(
      is_graph ? "graphs" : "graph_tagged_run_metadata");
  value.mutable_tensor()->add_string_val(is_graph ? whole.graph_def()
                                                  : whole.tagged_run_metadata().run_metadata());
  return value;
}

tb::SummaryMetadata MetadataOf(const tb::Summary::Value& value) {
  Metadata metadata = value.metadata();
  if (metadata.data_class() != Metadata::DATA_CLASS_UNKNOWN) return metadata;
  const auto take_as = [&](const char* plugin, const char* content) {
    metadata.mutable_plugin_data()->set_plugin_name(plugin);
    metadata.mutable_plugin_data()->set_content(content);
  };
  if (value.has_simple_value()) take_as("scalars", "");
  if (value.has_histo()) take_as("histograms", "");
  // Each plugin's own message, with converted_to_tensor set, and for audio the encoding WAV.
  if (value.has_image()) take_as("images", "\x10\x01");
  if (value.has_audio()) take_as("audio", "\x10\x0b\x18\x01");
  metadata.set_data_class(ClassOf(metadata.plugin_data().plugin_name()));
  return metadata;
}

tb::TensorProto TensorOf(tb::Summary::Value value) {
  if (value.has_histo()) return RowsOf(value.histo());
  if (value.has_tensor()) return std::move(*value.mutable_tensor());
  tb::TensorProto empty;  // HParams keeps its data in the metadata.
  empty.set_dtype(tb::TensorProto::DT_FLOAT);
  empty.mutable_tensor_shape()->add_dim();
  return empty;
}

std::vector<std::string> BlobsOf(tb::Summary::Value value) {
  if (value.has_image()) {
    return {std::to_string(value.image().width()), std::to_string(value.image().height()),
            value.image().encoded_image_string()};
  }
  if (value.has_audio()) return {value.audio().encoded_audio_string()};
  // A table of audio has a clip and a label in each row.
  const tb::TensorProto::Shape& shape = value.tensor().tensor_shape();
  const int stride = shape.dim_size() == 2 && shape.dim(1).size() == 2 ? 2 : 1;
  std::vector<std::string> blobs;
  for (int i = 0; i < value.tensor().string_val_size(); i += stride)
    blobs.push_back(std::move(*value.mutable_tensor()->mutable_string_val(i)));
  return blobs;
}

}  // namespace summaryd
