// What the package's thread does while it sleeps, and how lines reach a notebook's cell.
#include "runtime/base/mutex.h"
#include "runtime/python/binding.h"
#include "runtime/spool/shared_memory.h"

namespace summaryd::python {
namespace {

constexpr Duration kNoticeInterval = std::chrono::milliseconds(200);

std::atomic<uint32_t> bell = 0;

// Tell() may be called without the GIL, so its lines wait here for a thread that has it.
struct CellLines {
  static CellLines& Get() {
    static auto* const kLines = new CellLines();  // The package's thread outlives the statics.
    return *kLines;
  }

  Mutex mutex;
  std::string text ABSL_GUARDED_BY(mutex);
};

void KeepForCell(std::string_view message) {
  CellLines& lines = CellLines::Get();
  {
    const MutexLock lock(lines.mutex);
    lines.text.append("summaryd: ").append(message).append("\n");
  }
  spool::Bump(bell);
}

// Prints the helper's notices until the bell has rung. It takes the GIL only then.
uint32_t AwaitBell(uint32_t rings) {
  {
    const ReleasedGil released;
    do {
      spool::WaitForBump(bell, rings, kNoticeInterval);
      const WritersLock lock;
      JobLink::PrintAllNotices();
    } while (bell == rings);
    rings = bell;
  }
  ShowCellLines();
  return rings;
}

}  // namespace

void ShowCellLines() {
  if (take_told_line == nullptr) return;
  CellLines& lines = CellLines::Get();
  std::string text;
  {
    const MutexLock lock(lines.mutex);
    text.swap(lines.text);
  }
  if (text.empty()) return;
  const nb::error_scope keep_error;
  UnlessExiting([&] {
    PySys_FormatStderr("%s", text.c_str());
    if (PyObject* stream = PySys_GetObject("stderr"))
      Py_XDECREF(PyObject_CallMethod(stream, "flush", nullptr));
    PyErr_Clear();
  });
}

void DefineNotices(nb::module_& module) {
  module.def("await_bell", AwaitBell, nb::arg("rings"))
      .def("ring_bell", [] { spool::Bump(bell); })
      .def(
          "tell_in_cells", [](bool on) { take_told_line = on ? KeepForCell : nullptr; },
          nb::arg("on"));
}

}  // namespace summaryd::python
