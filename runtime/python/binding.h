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

// Lets None through to an argument, so that our own error can say what is wrong with it.
template <typename>
auto MayBeNone() {
  return nb::arg().none();
}

template <typename Result, typename... Arguments>
void DefineFunction(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, MayBeNone<Arguments>()...);
}

// In a notebook, writes the lines that wait for the GIL to the running cell. Needs the GIL.
void ShowCellLines();

// Runs `wait` without the GIL. A signal handler that raises, as Ctrl-C's does, ends it.
template <typename Wait>
void WaitInterruptibly(const Wait& wait) {
  bool raised = false;
  {
    ReleasedGil released;
    wait([&] { return raised = raised || released.SignalRaised(); });
  }
  ShowCellLines();
  if (raised) throw nb::python_error();
}

// Defines the functions that say how the process ends.
void DefineEndings(nb::module_& module);

// Defines the functions for summaries other than scalars, histograms, plain images and text.
void DefineMedia(nb::module_& module);

// Defines the classes and functions that `watch` and `tap` use.
void DefineWatching(nb::module_& module);

// Defines the functions of the package's thread.
void DefineNotices(nb::module_& module);

// Defines the walk through nested values.
void DefineNested(nb::module_& module);

// Defines the callbacks of PyTorch's modes and of weak references.
void DefineRelay(nb::module_& module);

// The callback of a PyTorch mode; relay.cc says what it asks of `mode`.
nb::object Relay(nb::handle mode, nb::handle function, nb::handle types, nb::handle args,
                 nb::handle kwargs);

// Calls with the tuple `args` and the dict `kwargs`, which may be unset.
nb::object Call(nb::handle callee, nb::handle args, nb::handle kwargs);

// Defines the tape on which PyTorch's calls are recorded.
void DefineTape(nb::module_& module);

// Defines the class that checks PyTorch tensors in main memory.
void DefineTorchTensors(nb::module_& module);

}  // namespace summaryd::python
