#include "runtime/python/add_scalar.h"

#include <algorithm>
#include <array>
#include <exception>

#include "runtime/python/arguments.h"

namespace summaryd::python {
namespace {

constexpr const char* kDoc =
    "add_scalar($self, /, tag, scalar_value, global_step=None, walltime=None, new_style=False, "
    "double_precision=False)\n--\n\n"
    "Logs one number.\n\n"
    "It is stored as float32, which is all that both of TensorBoard's loaders show, so\n"
    "`double_precision` has no effect. A finite value beyond that range is stored as its largest.";

constexpr std::array<std::string_view, 6> kNames = {"tag",      "scalar_value", "global_step",
                                                    "walltime", "new_style",    "double_precision"};
using Arguments = std::array<PyObject*, kNames.size()>;

// Matches the arguments to their names. An argument that was not given is null.
Arguments Bind(PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  Arguments bound{};
  if (count > std::ssize(bound)) nb::raise_type_error("add_scalar() takes at most 6 arguments");
  std::copy_n(values, count, bound.begin());
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_Size(keywords); ++i) {
    PyObject* keyword = PyTuple_GetItem(keywords, i);
    const auto at = static_cast<size_t>(std::ranges::find(kNames, ToTag(keyword)) - kNames.begin());
    if (at == bound.size() || bound[at] != nullptr) {
      nb::raise_type_error(
          "add_scalar() got an unexpected or repeated argument %s; it takes "
          "tag, scalar_value, global_step and walltime",
          nb::repr(keyword).c_str());
    }
    bound[at] = values[count + i];
  }
  if (bound[0] == nullptr || bound[1] == nullptr) {
    nb::raise_type_error("add_scalar() needs a tag and a scalar_value");
  }
  return bound;
}

nb::handle OrNone(PyObject* value) { return value == nullptr ? Py_None : value; }

PyObject* AddScalar(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  try {
    if (!nb::inst_ready(self)) nb::raise_type_error("SummaryWriter.__init__() was not called");
    const Arguments arguments = Bind(values, count, keywords);
    const nb::handle tag = arguments[0];
    const std::string_view name = ToTag(tag);
    PythonWriter& writer = *nb::inst_ptr<PythonWriter>(self);
    if (writer.awaits_device || (arguments[4] != nullptr && arguments[4] != Py_False) ||
        IsOnDevice(arguments[1])) [[unlikely]] {
      if (is_replaying) Py_RETURN_NONE;  // A deferred value would be logged after the replay.
      return UnlessExiting(nb::handle(self).attr("_add_scalar_slowly"), tag, OrNone(arguments[1]),
                           OrNone(arguments[2]), OrNone(arguments[3]), OrNone(arguments[4]))
          .release()
          .ptr();
    }
    const double value = ToScalar(tag, arguments[1], "value");
    const When when = ToWhen(tag, OrNone(arguments[2]), OrNone(arguments[3]));
    RaiseIfError(writer.core->AddScalar(name, value, when));
    Py_RETURN_NONE;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool wrong_type = error.type() == nb::exception_type::type_error;
    PyErr_SetString(wrong_type ? PyExc_TypeError : PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace

const PyType_Slot* AddScalarSlots() {
  // CPython's own way to pass a function of another signature.
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(AddScalar));
  static std::array<PyMethodDef, 2> methods = {{{.ml_name = "add_scalar",
                                                 .ml_meth = function,
                                                 .ml_flags = METH_FASTCALL | METH_KEYWORDS,
                                                 .ml_doc = kDoc}}};
  static const std::array<PyType_Slot, 2> kSlots = {
      {{.slot = Py_tp_methods, .pfunc = methods.data()}}};
  return kSlots.data();
}

}  // namespace summaryd::python
