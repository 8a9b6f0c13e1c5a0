#include "runtime/python/torch_tensors.h"

#include <array>

#include "runtime/numerics/blocks.h"

namespace summaryd::python {
namespace {

constexpr std::array kFloatTypes = {DataType::kFloat32, DataType::kBFloat16, DataType::kFloat16,
                                    DataType::kFloat64};
constexpr int64_t kElementsWorthReleasingTheGil = int64_t{1} << 22U;

}  // namespace

bool TorchReader::IsPlain(nb::handle value) const {
  return std::ranges::any_of(plain_types_,
                             [&](const nb::object& type) { return value.type().is(type); });
}

std::optional<Stats> TorchReader::PlainStatsOf(nb::handle tensor, bool with_squares) const {
  if (!IsPlain(tensor) || !tensor.attr(is_cpu_).is(Py_True) || tensor.attr(is_nested_).is(Py_True))
    return std::nullopt;
  return StatsOf(tensor, with_squares);
}

std::vector<size_t> TorchReader::CheckMany(const nb::list& tensors, Trace& trace,
                                           const std::vector<uint32_t>& sites,
                                           bool with_squares) const {
  std::vector<size_t> others;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!Note(tensors[i], trace, sites.at(i), with_squares)) others.push_back(i);
  }
  return others;
}

std::optional<Stats> TorchReader::StatsOf(nb::handle tensor, bool with_squares) const {
  const std::optional<TensorView> view = ViewOf(tensor);
  if (!view) return std::nullopt;
  std::optional<ReleasedGil> released;
  if (ElementCount(*view) >= kElementsWorthReleasingTheGil) released.emplace();
  return with_squares ? ComputeStats(*view) : CheckFinite(*view);
}

bool TorchReader::PassesOutput(nb::handle output, Trace& trace, uint32_t site) {
  if (PyTuple_CheckExact(output.ptr())) {
    return std::ranges::all_of(nb::borrow<nb::tuple>(output), [&](nb::handle item) {
      return item.is_none() || (IsPlain(item) && PassesOutput(item, trace, site));
    });
  }
  if (!IsPlain(output)) return false;
  // A parameter must get no weak reference, and a tensor from inference mode has no version.
  if (!output.type().is(plain_types_.front()) || output.attr(is_inference_)().is(Py_True))
    return Note(output, trace, site, /*with_squares=*/false);
  const auto version = nb::cast<int64_t>(output.attr(version_));
  if (last_passed_ && last_passed_().is(output) && version == last_version_) return true;
  if (!Note(output, trace, site, /*with_squares=*/false)) return false;
  last_passed_ = nb::weakref(output);
  last_version_ = version;
  return true;
}

bool TorchReader::Note(nb::handle tensor, Trace& trace, uint32_t site, bool with_squares) const {
  const std::optional<Stats> stats = PlainStatsOf(tensor, with_squares);
  if (!stats || stats->counts.nonfinite() > 0) return false;
  trace.NoteFinite(site, stats->magnitude());
  if (with_squares) trace.NoteSquares(site, stats->sum_squares);
  return true;
}

std::optional<TensorView> TorchReader::ViewOf(nb::handle tensor) const {
  const nb::object dtype = tensor.attr(dtype_);
  const auto known =
      std::ranges::find_if(dtypes_, [&](const nb::object& other) { return other.is(dtype); });
  if (known == dtypes_.end()) return std::nullopt;
  TensorView view;
  view.type = kFloatTypes.at(known - dtypes_.begin());
  const auto width = static_cast<int64_t>(SizeOf(view.type));
  try {
    const auto address = nb::cast<int64_t>(tensor.attr(data_ptr_)());
    // A sharded model frees its parameters' storage between uses, and leaves their shapes.
    if (address == width * nb::cast<int64_t>(tensor.attr(storage_offset_)())) return std::nullopt;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the address as an integer
    view.data = reinterpret_cast<const void*>(address);
  } catch (const nb::python_error& error) {
    // A sparse tensor has no address, and neither has one under a torch.func transform.
    if (error.matches(PyExc_RuntimeError)) return std::nullopt;
    throw;
  }
  if (tensor.attr(is_contiguous_)().is(Py_True)) {
    view.dimensions.push_back(
        {.size = nb::cast<int64_t>(tensor.attr(numel_)()), .stride_bytes = width});
    return view;
  }
  const auto sizes = nb::cast<std::vector<int64_t>>(tensor.attr("shape"));
  const auto strides = nb::cast<std::vector<int64_t>>(tensor.attr("stride")());
  for (size_t i = 0; i < sizes.size(); ++i)
    view.dimensions.push_back({.size = sizes[i], .stride_bytes = width * strides.at(i)});
  return view;
}

void DefineTorchTensors(nb::module_& module) {
  nb::class_<TorchReader>(module, "TorchReader")
      .def(nb::init<std::vector<nb::object>, std::vector<nb::object>>())
      .def("is_plain_and_finite", &TorchReader::IsPlainAndFinite)
      .def("passes_output", &TorchReader::PassesOutput, nb::arg().none(), nb::arg(), nb::arg())
      .def("check_many", &TorchReader::CheckMany)
      .def("stats_of", &TorchReader::StatsOf, nb::arg("tensor"), nb::arg("with_squares") = false);
  DefineTorchWeights(module);
}

}  // namespace summaryd::python
