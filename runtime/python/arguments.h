// From Python objects to the Writer's arguments. A wrong one raises, naming the tag.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/numerics/blocks.h"
#include "runtime/writer/writer_core.h"

namespace summaryd::python {

namespace nb = nanobind;

// The one place where a status becomes an exception.
void RaiseIfError(const absl::Status& status);

// Borrows from `tag`.
std::string_view ToTag(nb::handle tag);

// Takes any real number, and an array or tensor of one element.
double ToScalar(nb::handle tag, nb::handle value, const char* what);

When ToWhen(nb::handle tag, nb::handle step, nb::handle walltime);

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

}  // namespace summaryd::python
