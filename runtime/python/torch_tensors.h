// Checks PyTorch tensors in main memory, in place. It asks a tensor's Python object for its address
// and type, so the module need not link PyTorch.
#pragma once

#include <optional>
#include <vector>

#include "runtime/python/binding.h"
#include "runtime/watch/trace.h"

namespace summaryd::python {

inline nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

class TorchReader {
 public:
  // `plain_types` are the classes whose methods can be trusted. `dtypes` match kFloatTypes.
  TorchReader(std::vector<nb::object> plain_types, std::vector<nb::object> dtypes)
      : plain_types_(std::move(plain_types)), dtypes_(std::move(dtypes)) {}

  bool IsPlain(nb::handle value) const;

  // The stats of a plain tensor in main memory. Unset for any other, and for a type with no kernel.
  std::optional<Stats> PlainStatsOf(nb::handle tensor, bool with_squares) const;

  // Notes the magnitudes of the plain and finite tensors, and returns the indexes of the others.
  std::vector<size_t> CheckMany(const nb::list& tensors, Trace& trace,
                                const std::vector<uint32_t>& sites, bool with_squares) const;

  // Whether the tensor is a plain one in main memory, and finite. If so, notes its magnitude.
  bool IsPlainAndFinite(nb::handle tensor, Trace& trace, uint32_t site) const {
    return Note(tensor, trace, site, /*with_squares=*/false);
  }

  // Whether a module's output is a plain and finite tensor, or a tuple of those and of None. If so,
  // notes its magnitude. It does not read again the tensor that it has last passed.
  bool PassesOutput(nb::handle output, Trace& trace, uint32_t site);

  // Takes a strided tensor in main memory, of any class. Returns None if it cannot be read.
  std::optional<Stats> StatsOf(nb::handle tensor, bool with_squares) const;

 private:
  bool Note(nb::handle tensor, Trace& trace, uint32_t site, bool with_squares) const;
  std::optional<TensorView> ViewOf(nb::handle tensor) const;

  std::vector<nb::object> plain_types_;
  std::vector<nb::object> dtypes_;
  nb::object last_passed_;  // A weak reference.
  int64_t last_version_ = 0;
  nb::object version_ = Interned("_version");
  nb::object is_inference_ = Interned("is_inference");
  nb::object is_cpu_ = Interned("is_cpu");
  nb::object is_nested_ = Interned("is_nested");
  nb::object dtype_ = Interned("dtype");
  nb::object data_ptr_ = Interned("data_ptr");
  nb::object storage_offset_ = Interned("storage_offset");
  nb::object is_contiguous_ = Interned("is_contiguous");
  nb::object numel_ = Interned("numel");
};

// Defines the walks over weights and gradients.
void DefineTorchWeights(nb::module_& module);

}  // namespace summaryd::python
