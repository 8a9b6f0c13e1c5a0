// What the files that define the module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/python/add_scalar.h"
#include "runtime/python/arguments.h"

namespace summaryd::python {

// These two let None through to each argument, so that we can say what is wrong with it.
template <typename>
auto MayBeNone() {
  return nb::arg().none();
}

template <typename Result, typename Self, typename... Arguments>
void DefineMethod(nb::class_<Self>& type, const char* name, Result (*method)(Self&, Arguments...)) {
  type.def(name, method, MayBeNone<Arguments>()...);
}

template <typename Result, typename... Arguments>
void DefineFunction(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, MayBeNone<Arguments>()...);
}

// All that is neither a scalar, a histogram, a plain image nor text.
void DefineMedia(nb::module_& module, nb::class_<PythonWriter>& writer_class);

// What `watch` and `tap` need.
void DefineWatching(nb::module_& module, nb::class_<PythonWriter>& writer_class);

}  // namespace summaryd::python
