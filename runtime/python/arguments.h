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

// Python objects that the writer package hands over when it is imported. They are kept because
// nothing can be imported once the interpreter is shutting down.
inline nb::handle lazy_modules;  // summaryd._writer.lazy
inline nb::handle stopped_class;

// Whether it is a PyTorch tensor outside main memory, which reading would wait for.
bool IsOnDevice(nb::handle value);

// Takes any real number, and an array or tensor of one element.
double ToScalar(nb::handle tag, nb::handle value, const char* what);

When ToWhen(nb::handle tag, nb::handle step, nb::handle walltime);

inline std::string ToString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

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

// Returns work(view). Releasing the GIL can cost a whole switch interval, so it is released only
// for a large array.
template <typename Work>
auto RunOn(const Array& array, const Work& work) {
  constexpr int64_t kManyElements = int64_t{1} << 17U;
  std::optional<ReleasedGil> released;
  if (ElementCount(array.view()) >= kManyElements) released.emplace();
  return work(array.view());
}

}  // namespace summaryd::python
