#include "runtime/python/arguments.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd::python {
namespace {

// Calls a function of arrays.py, which converts the values of any framework.
template <typename... Arguments>
nb::object Convert(const char* function, Arguments... arguments) {
  const nb::object arrays = UnlessExiting([] { return nb::getattr(lazy_modules, "arrays"); });
  return UnlessExiting(arrays.attr(function), arguments...);
}

enum class Origin : uint8_t { kOther, kTorch, kNumPyNumber, kNumPy };

// The stable ABI gives a type's name only as a new string, so the answer is kept for each type.
Origin OriginOf(nb::handle value) {
  static auto* const kKnown = new absl::flat_hash_map<PyObject*, Origin>();
  const nb::handle type = value.type();
  if (const auto known = kKnown->find(type.ptr()); known != kKnown->end()) return known->second;
  const std::string name = nb::type_name(type).c_str();
  Origin origin = name == "torch.Tensor" ? Origin::kTorch : Origin::kOther;
  if (name.starts_with("numpy.")) origin = Origin::kNumPy;
  if (name.starts_with("numpy.float") || name.starts_with("numpy.int"))
    origin = Origin::kNumPyNumber;
  if (kKnown->size() < 1000) kKnown->emplace(type.inc_ref().ptr(), origin);
  return origin;
}

// The plain number in a PyTorch tensor or a NumPy scalar, which is what most jobs log. Anything
// else, or anything unusual about it, is left as it is for the slow path.
nb::object Unwrap(nb::handle value) {
  if (const Origin origin = OriginOf(value);
      origin == Origin::kTorch || origin == Origin::kNumPyNumber) {
    static PyObject* const kItem = PyUnicode_InternFromString("item");
    PyObject* const self = value.ptr();
    if (PyObject* item = UnlessExiting(PyObject_VectorcallMethod, kItem, &self, 1, nullptr))
      return nb::steal(item);
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::borrow(value);
}

// From a format of the struct module, if it is a number in this machine's byte order.
std::optional<DataType> DataTypeOf(std::string_view format, size_t item_bytes) {
  using enum DataType;
  if (format.size() == 2 && std::string_view("@=<").find(format[0]) != std::string_view::npos) {
    format.remove_prefix(1);
  }
  if (format.size() != 1 || item_bytes > 8 || !std::has_single_bit(item_bytes)) return std::nullopt;
  const auto width = static_cast<size_t>(std::countr_zero(item_bytes));
  if (std::string_view("bhilqn").find(format) != std::string_view::npos) {
    return std::array{kInt8, kInt16, kInt32, kInt64}[width];
  }
  if (std::string_view("BHILQN").find(format) != std::string_view::npos) {
    return std::array{kUint8, kUint16, kUint32, kUint64}[width];
  }
  if (format == "d") return kFloat64;
  if (format == "f") return kFloat32;
  if (format == "e") return kFloat16;
  if (format == "?") return kBool;
  return std::nullopt;
}

int64_t ToStep(nb::handle tag, nb::handle step) {
  if (const nb::object plain = PyLong_Check(step.ptr()) ? nb::borrow(step) : Unwrap(step);
      PyLong_Check(plain.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(plain.ptr(), &overflow);
    if (overflow == 0) return value;
  }
  return nb::cast<int64_t>(Convert("to_step", tag, step));
}

}  // namespace

void RaiseIfError(const absl::Status& status) {
  if (absl::IsCancelled(status)) throw nb::python_error();  // A signal handler has raised.
  if (absl::IsAborted(status)) {
    const StopRequest stop = ParseStop(MessageOf(status));
    PyErr_SetObject(stopped_class.ptr(),
                    stopped_class(stop.text.c_str(), stop.incident.c_str()).ptr());
    throw nb::python_error();
  }
  if (!status.ok()) throw nb::value_error(RepairUtf8(MessageOf(status)).c_str());
}

std::string_view ToTag(nb::handle tag) {
  if (!PyUnicode_Check(tag.ptr()))
    nb::raise_type_error("tag %s is not a str", nb::repr(tag).c_str());
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(tag.ptr(), &size);
  if (text == nullptr) {
    PyErr_Clear();
    RaiseIfError(Invalid("tag %s is not UTF-8", nb::repr(tag).c_str()));
  }
  return {text, static_cast<size_t>(size)};
}

bool IsOnDevice(nb::handle value) {
  if (PyFloat_CheckExact(value.ptr()) || PyLong_Check(value.ptr())) return false;
  if (const Origin origin = OriginOf(value);
      origin == Origin::kNumPy || origin == Origin::kNumPyNumber) {
    return false;
  }
  static PyObject* const kIsCpu = PyUnicode_InternFromString("is_cpu");
  // nb::getattr() with a default cannot be unwound, and PyObject_GetAttr() is slow on a miss.
  static PyObject* const kGetattr = nb::object(nb::builtins()["getattr"]).release().ptr();
  const std::array arguments = {value.ptr(), kIsCpu, Py_None};
  const nb::object is_cpu = nb::steal(
      UnlessExiting(PyObject_Vectorcall, kGetattr, arguments.data(), arguments.size(), nullptr));
  if (!is_cpu) PyErr_Clear();
  return is_cpu.is(Py_False);
}

double ToScalar(nb::handle tag, nb::handle value, const char* what) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
  const nb::object plain = Unwrap(value);
  if (PyFloat_Check(plain.ptr())) return PyFloat_AsDouble(plain.ptr());
  if (PyLong_Check(plain.ptr())) {
    const double number = PyLong_AsDouble(plain.ptr());
    if (number != -1 || PyErr_Occurred() == nullptr) return number;
    PyErr_Clear();
  }
  return nb::cast<double>(Convert("to_scalar", tag, value, what));
}

When ToWhen(nb::handle tag, nb::handle step, nb::handle walltime) {
  When when;
  if (!step.is_none()) when.step = ToStep(tag, step);
  if (!walltime.is_none()) when.wall_time_unix_seconds = ToScalar(tag, walltime, "walltime");
  return when;
}

Array::Array(nb::handle tag, nb::handle values) {
  const auto converted = nb::cast<nb::tuple>(Convert("to_array", tag, values));
  if (!Borrow(converted[0], nb::cast<bool>(converted[1]))) {
    nb::raise_type_error("tag %s: cannot read the memory of a %s", Quoted(ToTag(tag)).c_str(),
                         nb::inst_name(values).c_str());
  }
}

bool Array::Borrow(nb::handle values, bool is_bfloat16) {
  if (PyObject_GetBuffer(values.ptr(), &buffer_, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DataType> type = DataTypeOf(buffer_.format, buffer_.itemsize);
  if (!type) {
    PyBuffer_Release(&buffer_);
    return false;
  }
  view_.data = buffer_.buf;
  view_.type = is_bfloat16 ? DataType::kBFloat16 : *type;
  for (int i = 0; i < buffer_.ndim; ++i) {
    view_.dimensions.push_back({.size = buffer_.shape[i], .stride_bytes = buffer_.strides[i]});
  }
  return true;
}

}  // namespace summaryd::python
