#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "runtime/writer/writer_core.h"

namespace summaryd::python {

// The C++ side of summaryd._native.Writer, which SummaryWriter inherits from.
struct PythonWriter {
  std::unique_ptr<WriterCore> core;
  // Values are still on their way from a device, so each call must first look for them.
  bool awaits_device = false;
  nanobind::object ask_watches = {};  // NOLINT(readability-redundant-member-init): it is set later
};

// Type slots that give that class its `add_scalar`. It is a plain CPython method, since a Python
// frame and nanobind's dispatch would together cost more than all the rest of the call.
const PyType_Slot* AddScalarSlots();

}  // namespace summaryd::python
