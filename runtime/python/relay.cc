// Callbacks in which a Python frame of ours would change what the job sees.
#include <array>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "runtime/python/binding.h"

namespace summaryd::python {
namespace {

thread_local int relays_running = 0;

// The callback of a PyTorch mode. It runs the job's op with no Python frame of ours above it, so a
// warning from the op keeps the job's own file and line.
//
// `mode` has two attributes. `ignored` is a set of functions that are only to be run. `before`
// takes any other function with its args and kwargs, and returns a tuple of:
// - what to call in its place, and the args and the kwargs for that;
// - None, or a function that takes the result and the exception, and returns the job's result.
nb::object Relay(nb::handle mode, nb::handle function, nb::handle /*types*/, nb::handle given_args,
                 nb::handle given_kwargs) {
  static PyObject* const kIgnored = PyUnicode_InternFromString("ignored");
  static PyObject* const kBefore = PyUnicode_InternFromString("before");
  const auto call = [](nb::handle callee, nb::handle args, nb::handle kwargs) {
    PyObject* const result = UnlessExiting(PyObject_Call, callee.ptr(), args.ptr(), kwargs.ptr());
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  };

  ++relays_running;
  const absl::Cleanup leave = [] { --relays_running; };
  const nb::tuple args(given_args);
  const nb::dict kwargs = given_kwargs.is_none() ? nb::dict() : nb::cast<nb::dict>(given_kwargs);
  if (nb::borrow<nb::set>(mode.attr(kIgnored)).contains(function))
    return call(function, args, kwargs);

  const auto plan = nb::cast<nb::tuple>(UnlessExiting(mode.attr(kBefore), function, args, kwargs));
  const nb::object after = plan[3];
  nb::object result;
  try {
    result = call(nb::object(plan[0]), nb::cast<nb::tuple>(plan[1]), nb::cast<nb::dict>(plan[2]));
  } catch (const nb::python_error& error) {
    if (!after.is_none()) UnlessExiting(after, nb::none(), error.value());
    throw;
  }
  return after.is_none() ? result : UnlessExiting(after, result, nb::none());
}

// Returns a descriptor that binds Relay to a mode. The look-up runs no Python code, since PyTorch
// turns a Ctrl-C there into an error of its own. torch.compile does not use the class's slot, and
// traces the `__get__` in its dict, which is `get_for_compiler`.
nb::object RelayMethod(nb::handle get_for_compiler) {
  static const nb::handle kRelay =
      nb::cpp_function(Relay, nb::arg("mode"), nb::arg("function"), nb::arg("types"),
                       nb::arg("args") = nb::tuple(), nb::arg("kwargs") = nb::none())
          .release();
  static const nb::handle kMethodType =
      nb::object(nb::module_::import_("types").attr("MethodType")).release();
  const descrgetfunc bind = [](PyObject* /*self*/, PyObject* mode, PyObject* /*kind*/) {
    if (mode == nullptr) return kRelay.inc_ref().ptr();
    return PyObject_CallFunctionObjArgs(kMethodType.ptr(), kRelay.ptr(), mode, nullptr);
  };
  std::array<PyType_Slot, 2> slots{
      {{.slot = Py_tp_descr_get, .pfunc = reinterpret_cast<void*>(bind)}, {}}};
  PyType_Spec spec{.name = "summaryd.RelayMethod",
                   .basicsize = 0,
                   .itemsize = 0,
                   .flags = Py_TPFLAGS_DEFAULT,
                   .slots = slots.data()};
  const nb::object kind = nb::steal(PyType_FromSpec(&spec));
  if (!kind) throw nb::python_error();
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
  module.def("is_in_relay", [] { return relays_running > 0; });
  DefineFunction(module, "call_past_signals", CallPastSignals);
  DefineFunction(module, "relay_method", RelayMethod);
}

}  // namespace summaryd::python
