#include "summaryd/daemon/record_checks.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/base/limits.h"
#include "runtime/base/secrets.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/png.h"

namespace summaryd {
namespace {

absl::Status CheckCounts(const v1::Counts& counts) {
  const uint64_t size = counts.size();
  if (counts.nan() > size || counts.pos_inf() > size - counts.nan() ||
      counts.neg_inf() > size - counts.nan() - counts.pos_inf()) {
    return Invalid("the non-finite counts add up to more than their size of %d", size);
  }
  return absl::OkStatus();
}

absl::Status CheckHistogram(const v1::Histogram& histogram) {
  const auto& limits = histogram.bucket_limits();
  const auto& counts = histogram.bucket_counts();
  const auto finite = [](double value) { return std::isfinite(value); };
  if (limits.size() != counts.size()) {
    return Invalid("the histogram has %d bucket limits and %d bucket counts", limits.size(),
                   counts.size());
  }
  const std::array totals = {histogram.min(), histogram.max(), histogram.num(), histogram.sum(),
                             histogram.sum_squares()};
  if (!std::ranges::all_of(totals, finite) || !std::ranges::all_of(limits, finite) ||
      !std::ranges::all_of(counts, finite)) {
    return Invalid(
        "the histogram holds NaN or Inf; bucket the finite values, and count the rest in "
        "`nonfinite`");
  }
  if (histogram.raw()) return CheckCounts(histogram.nonfinite());
  if (!std::ranges::is_sorted(limits))
    return Invalid("the histogram's bucket limits do not ascend");
  if (histogram.min() > histogram.max()) return Invalid("the histogram's min is above its max");
  if (std::ranges::any_of(counts, [](double count) { return count < 0; })) {
    return Invalid("the histogram has a negative bucket count");
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  if (total > histogram.num() * (1 + 1e-9)) {
    return Invalid("the histogram's buckets hold %g values, but its num is %g", total,
                   histogram.num());
  }
  return CheckCounts(histogram.nonfinite());
}

absl::Status PrepareImage(v1::Image& image) {
  if (std::min(image.height(), image.width()) == 0 ||
      std::max(image.height(), image.width()) > INT32_MAX || image.channels() < 1 ||
      image.channels() > 4) {
    return Invalid("the image is %d x %d x %d, and needs a height, a width and 1 to 4 channels",
                   image.height(), image.width(), image.channels());
  }
  SUMMARYD_RETURN_IF_ERROR(CheckCounts(image.nonfinite()));
  if (image.has_pixels()) return EncodePng(image);
  if (!image.png().starts_with("\x89PNG\r\n\x1a\n") && !image.gif().starts_with("GIF8"))
    return Invalid("the image has neither pixels nor a PNG or a GIF");
  return absl::OkStatus();
}

bool IsProtocolBuffer(const std::string& bytes) {
  return google::protobuf::UnknownFieldSet().ParseFromString(bytes);
}

constexpr uint32_t kString = 7;

// TensorBoard's loaders parse the tensors of its own plugins, and stop at any form that TensorFlow
// would not write.
bool FitsItsPlugin(const v1::Tensor& tensor) {
  constexpr uint32_t kDouble = 2;
  const std::string& plugin = tensor.plugin();
  const auto& shape = tensor.shape();
  const bool strings = tensor.dtype() == kString && tensor.data_class() == 0;
  if (plugin.starts_with("graph")) return strings && shape.empty();
  if (plugin == "text") return strings;
  if (plugin == "images") return strings && shape.size() == 1 && shape[0] >= 2;
  if (plugin == "audio") return strings && shape.size() == 2 && shape[1] == 2;
  if (plugin != "histograms") return !plugin.empty() && plugin != "scalars";
  std::vector<double> numbers(tensor.data().size() / sizeof(double));
  tensor.data().copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(double));
  return tensor.dtype() == kDouble && shape.size() == 2 && shape[1] == 3 &&
         std::ranges::all_of(numbers, [](double number) { return std::isfinite(number); });
}

absl::Status CheckTensor(const v1::Tensor& tensor) {
  // By TensorFlow's DataType; 0 where we take no such type, and for a string.
  constexpr std::array<size_t, 24> kElementBytes = {0, 4, 8, 4, 1, 2, 1,  0, 8, 8, 1, 0,
                                                    0, 0, 2, 0, 0, 2, 16, 2, 0, 0, 4, 8};
  const std::string& plugin = tensor.plugin();
  if (!FitsItsPlugin(tensor))
    return Invalid("the plugin %s takes no such tensors; use the record of its own kind",
                   Quoted(plugin));
  // TensorBoard's loader has no reader for the other classes of a tensor of any type.
  if (tensor.data_class() != 0 && tensor.data_class() != 2) {
    return Invalid("the data class must be unset or 2, for a tensor");
  }
  if (tensor.dtype() == 0 && plugin == "hparams") return absl::OkStatus();
  const size_t width = tensor.dtype() < kElementBytes.size() ? kElementBytes[tensor.dtype()] : 0;
  if (width == 0 && tensor.dtype() != kString)
    return Invalid("dtype %d is not one that is stored", tensor.dtype());
  double elements = 1;
  for (const int64_t size : tensor.shape())
    elements *= size < 0 || size > INT32_MAX ? NAN : static_cast<double>(size);
  if (tensor.shape_size() > 32 ||
      elements * static_cast<double>(width) != static_cast<double>(tensor.data().size()) ||
      (width == 0 ? elements : 0) != tensor.strings_size()) {
    return Invalid("the tensor's data does not fit its shape and type");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrepareKind(v1::Record& record, size_t bytes) {
  // The slack is for a PNG that came out larger than its pixels, and for the other fields.
  if (bytes > kMaxSummaryBytes + (record.image().has_png() ? kMiB : 2 * kMaxTagBytes)) {
    return Invalid("%d bytes are over the summary size limit of %d MiB", bytes,
                   kMaxSummaryBytes / kMiB);
  }
  if (!std::isfinite(record.wall_time_unix_seconds())) {
    return Invalid("the wall time is %f", record.wall_time_unix_seconds());
  }
  if (record.has_histogram()) return CheckHistogram(record.histogram());
  if (record.has_image()) return PrepareImage(*record.mutable_image());
  if (record.has_tensor()) return CheckTensor(record.tensor());
  if (record.has_audio() && !record.audio().wav().starts_with("RIFF")) {
    return Invalid("the audio is not a WAV file");
  }
  if (record.has_graph() && (record.graph().data_case() == v1::Graph::DATA_NOT_SET ||
                             !IsProtocolBuffer(record.graph().graph_def()) ||
                             !IsProtocolBuffer(record.graph().run_metadata()))) {
    return Invalid("the graph is not a protocol buffer");
  }
  if (record.has_finding() && bytes > 32 * kKiB)
    return Invalid("a finding is over the limit of 32 KiB");
  // A traced step may know neither the counts nor the size of a tensor.
  if (record.has_finding() && !record.finding().watched().uncounted())
    return CheckCounts(record.finding().counts());
  if (record.has_finding()) return absl::OkStatus();
  if ((record.has_exit() || record.has_gap()) && bytes > 8 * kKiB) {
    return Invalid("an exit's or a gap's texts are over the limit of 8 KiB");
  }
  if (record.has_exit()) {
    v1::Exit& exit = *record.mutable_exit();
    for (std::string* text : {exit.mutable_type(), exit.mutable_message(), exit.mutable_source()})
      *text = MaskOwnSecrets(*text);
  }
  if (record.kind_case() == v1::Record::KIND_NOT_SET) {
    return Invalid("the record holds no value of a kind that this daemon knows");
  }
  return absl::OkStatus();
}

}  // namespace summaryd
