// From Python objects to the Writer's arguments. A wrong one raises, naming the tag.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/numerics/blocks.h"
#include "runtime/python/gil.h"
#include "runtime/writer/writer_core.h"

namespace summaryd::python {

namespace nb = nanobind;

// The one place where a status becomes an exception.
void RaiseIfError(const absl::Status& status);

// Borrows from `tag`.
std::string_view ToTag(nb::handle tag);

// summaryd._lazy.load, which still works when the interpreter is too far gone to import anything.
inline nb::handle load_module;

// Whether it is a PyTorch tensor outside main memory, which reading would wait for.
bool IsOnDevice(nb::handle value);

// Takes any real number, and an array or tensor of one element.
double ToScalar(nb::handle tag, nb::handle value, const char* what);

When ToWhen(nb::handle tag, nb::handle step, nb::handle walltime);

inline std::string ToString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// nan, pos_inf, neg_inf, size, min, max, sum and sum_squares. Python passes Stats as this.
using StatsTuple = std::array<double, 8>;
Stats FromTuple(const StatsTuple& numbers);
StatsTuple ToTuple(const Stats& stats);

// Keeps an array of any framework alive, and describes its memory. Needs the GIL to be made and
// to be destroyed.
class Array {
 public:
  Array(nb::handle tag, nb::handle values);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { PyBuffer_Release(&buffer_); }

  const TensorView& view() const { return view_; }

 private:
  bool Borrow(nb::handle values, bool is_bfloat16);

  Py_buffer buffer_{};
  TensorView view_{};
};

// Gives work(view). Releasing the GIL can cost a whole switch interval, so only long work does.
template <typename Work>
auto RunOn(const Array& array, const Work& work) {
  constexpr int64_t kManyElements = int64_t{1} << 17U;
  std::optional<ReleasedGil> released;
  if (ElementCount(array.view()) >= kManyElements) released.emplace();
  return work(array.view());
}

}  // namespace summaryd::python
