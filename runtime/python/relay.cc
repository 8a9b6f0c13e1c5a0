// Callbacks in which a Python frame of ours would change what the job sees.
#include <array>
#include <memory>

#include "runtime/python/binding.h"

namespace summaryd::python {

nb::object Call(nb::handle callee, nb::handle args, nb::handle kwargs) {
  PyObject* const result = UnlessExiting(PyObject_Call, callee.ptr(), args.ptr(), kwargs.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// The callback of a PyTorch mode. It runs the job's op with no Python frame of ours above it, so a
// warning from the op keeps the job's own file and line.
//
// `mode.before` takes the function with its args and kwargs, and returns a tuple of:
// - what to call in its place, and the args and the kwargs for that;
// - None, or a function that takes the result and the exception, and returns the job's result.
nb::object Relay(nb::handle mode, nb::handle function, nb::handle /*types*/, nb::handle given_args,
                 nb::handle given_kwargs) {
  static PyObject* const kBefore = PyUnicode_InternFromString("before");
  const nb::tuple args(given_args);
  const nb::dict kwargs = given_kwargs.is_none() ? nb::dict() : nb::cast<nb::dict>(given_kwargs);
  const auto plan = nb::cast<nb::tuple>(UnlessExiting(mode.attr(kBefore), function, args, kwargs));
  const nb::object after = plan[3];
  nb::object result;
  try {
    result = Call(nb::object(plan[0]), nb::cast<nb::tuple>(plan[1]), nb::cast<nb::dict>(plan[2]));
  } catch (const nb::python_error& error) {
    if (!after.is_none()) UnlessExiting(after, nb::none(), error.value());
    throw;
  }
  return after.is_none() ? result : UnlessExiting(after, result, nb::none());
}

namespace {

// Returns a descriptor that binds `callback` to a mode. The look-up runs no Python code, since
// PyTorch turns a Ctrl-C there into an error of its own. torch.compile does not use the class's
// slot, and traces the `__get__` in its dict, which is `get_for_compiler`.
nb::object ModeMethod(nb::handle callback, nb::handle get_for_compiler) {
  static const nb::handle kMethodType =
      nb::object(nb::module_::import_("types").attr("MethodType")).release();
  static PyObject* const kCallback = PyUnicode_InternFromString("callback");
  const descrgetfunc bind = [](PyObject* self, PyObject* mode, PyObject* /*kind*/) {
    const nb::object unbound = nb::steal(PyObject_GetAttr(self, kCallback));
    if (mode == nullptr || !unbound) return unbound.inc_ref().ptr();
    return PyObject_CallFunctionObjArgs(kMethodType.ptr(), unbound.ptr(), mode, nullptr);
  };
  std::array<PyType_Slot, 2> slots{
      {{.slot = Py_tp_descr_get, .pfunc = reinterpret_cast<void*>(bind)}, {}}};
  PyType_Spec spec{.name = "summaryd.ModeMethod",
                   .basicsize = 0,
                   .itemsize = 0,
                   .flags = Py_TPFLAGS_DEFAULT,
                   .slots = slots.data()};
  const nb::object kind = nb::steal(PyType_FromSpec(&spec));
  if (!kind) throw nb::python_error();
  kind.attr(kCallback) = callback;
  nb::steal(PyObject_GenericGetDict(kind.ptr(), nullptr))["__get__"] = get_for_compiler;
  PyType_Modified(reinterpret_cast<PyTypeObject*>(kind.ptr()));
  return kind();
}

// For a weak reference's callback, whose exceptions Python drops. The handlers of waiting signals
// run first, and what one raises is raised again in the next Python code of the main thread.
void CallPastSignals(nb::handle function, nb::handle argument) {
  std::unique_ptr<nb::python_error> raised;
  if (Py_MakePendingCalls() < 0) raised = std::make_unique<nb::python_error>();
  UnlessExiting(function, argument);
  const auto raise = [](void* error) {
    std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(error))->restore();
    return -1;
  };
  if (raised != nullptr) Py_AddPendingCall(raise, raised.release());
}

}  // namespace

void DefineRelay(nb::module_& module) {
  module.def("relay", Relay, nb::arg("mode"), nb::arg("function"), nb::arg("types"),
             nb::arg("args") = nb::tuple(), nb::arg("kwargs") = nb::none());
  DefineFunction(module, "call_past_signals", CallPastSignals);
  DefineFunction(module, "mode_method", ModeMethod);
  DefineTape(module);
}

}  // namespace summaryd::python
