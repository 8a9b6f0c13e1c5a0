// Records the torch functions that one thread calls, as a graph of entries that can be run again.
//
// This is the path that every function takes. It makes an entry only for a result that a replay
// could need: one with a gradient, one that is not finite, or one that a device holds. A finite
// result in main memory is simply given to the entries that take it. recorder.py has the rarer
// calls.
#include <memory>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "runtime/python/torch_tensors.h"

namespace summaryd::python {
namespace {

using nb::literals::operator""_a;

constexpr uint64_t kOrdersPerEntry = 1U << 16U;  // For the checks that a replay makes inside it.
constexpr size_t kMaxEntries = 20'000;
constexpr size_t kMaxFrames = 64;
constexpr Py_ssize_t kMaxItems = 256;  // A longer sequence takes the bounded walk of nested.cc.
constexpr int64_t kLargeElements = 1 << 20;
constexpr int kMaxNesting = 3;

// As in functions.py.
enum class Kind : uint8_t {
  kIgnored,        // It computes nothing.
  kPure,           // Its results follow from its arguments.
  kSpecial,        // The mode's `before` plans it.
  kSpecialOnTape,  // It is special if it takes a result or needs a gradient, and else pure.
  kReadsGradient,
  kQuestion,  // It hands a value to Python.
  kAlias,     // It is pure, and its result has the values of its argument.
};

// What is known of a tensor's values. As in tape.py.
enum class Grade : uint8_t { kFinite, kUnread, kHasGradient, kBad };

struct Entry {
  Entry() = default;
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  // An entry keeps those before it alive, so a chain is freed in a loop and not by recursion.
  ~Entry() {
    static std::vector<nb::object> unfreed;  // The GIL guards both.
    static bool is_freeing = false;
    --*count;
    unfreed.push_back(std::move(arguments));
    if (std::exchange(is_freeing, true)) return;
    while (!unfreed.empty()) {
      const nb::object last = std::move(unfreed.back());
      unfreed.pop_back();
    }
    is_freeing = false;
  }

  nb::object function, arguments, autocast;
  nb::object rng = nb::none(), call = nb::none();
  nb::object layer = nb::none();  // The name of the module inside which it was recorded.
  std::vector<std::pair<nb::object, nb::object>> frames;  // Each is a code and an offset in it.
  uint64_t order = 0;
  uint64_t position = 0;  // How many calls the tape had seen.
  bool grad_enabled = false;
  std::shared_ptr<size_t> count;  // Of its tape's entries.
};

// Stands for a tensor that an entry returned.
struct Result {
  nb::object entry, tensor;  // The second is a weak reference.
  size_t number = 0;
  int64_t version = 0;
  Grade grade = Grade::kFinite;
  nb::object field = nb::none();  // Its name in a loader's batch.
};

// The parts of PyTorch that a tape calls.
struct Torch {
  explicit Torch(nb::handle parts)
      : reader(parts.attr("reader")),
        tensor_type(parts.attr("tensor_type")),
        kinds(parts.attr("kinds")),
        guard_thread(parts.attr("guard_thread")),
        is_grad_enabled(parts.attr("is_grad_enabled")),
        is_autocast_enabled(parts.attr("is_autocast_enabled")),
        is_jit_tracing(parts.attr("is_jit_tracing")),
        function_type(parts.attr("function_type")) {}

  nb::object reader, tensor_type, kinds, guard_thread;
  nb::object is_grad_enabled, is_autocast_enabled, is_jit_tracing, function_type;
  nb::object base = Interned("_base"), version = Interned("_version"), depth = Interned("depth"),
             dtype = Interned("dtype"), is_leaf = Interned("is_leaf"), numel = Interned("numel"),
             requires_grad = Interned("requires_grad"), is_cpu = Interned("is_cpu"),
             is_meta = Interned("is_meta"), is_float = Interned("is_floating_point"),
             is_complex = Interned("is_complex"), is_inference = Interned("is_inference"),
             back = Interned("f_back"), offset = Interned("f_lasti"), out = Interned("out"),
             inplace = Interned("inplace");
};

// Belongs to one thread, but a tensor may die on any.
class Tape {
 public:
  // `parts` has the fields of Torch. Most methods take the mode, which has the slow paths.
  explicit Tape(nb::handle parts) : torch_(parts) {
    on_death_ = nb::cpp_function([weak = std::weak_ptr(table_)](nb::handle reference) {
      if (const std::shared_ptr<Table> table = weak.lock()) table->Erase(reference.ptr());
    });
  }

  nb::object Run(nb::handle mode, nb::handle function, nb::handle args, nb::handle kwargs) {
    const nb::handle named = kwargs.is_none() ? nb::handle() : kwargs;
    Kind kind = KindOf(function);
    if (kind == Kind::kIgnored ||
        (kind == Kind::kQuestion && !tells_of_questions && !IsBad(args[0])))
      return Call(function, args, named);
    const bool records = is_listening && !is_in_function && std::this_thread::get_id() == thread_ &&
                         nb::cast<int>(torch_.guard_thread.attr(torch_.depth)) == 0 &&
                         torch_.is_jit_tracing().is_none();
    has_read_gradient |= records && kind == Kind::kReadsGradient;
    const bool is_idle =
        kind == Kind::kReadsGradient || (records && kind == Kind::kAlias && !IsOnTape(args[0]));
    if (!records || is_idle) return RunAsCaller(mode, function, args, named);

    ++position;
    is_in_function = true;
    const absl::Cleanup leave = [this] { is_in_function = false; };
    const bool is_random = kind == Kind::kSpecialOnTape;
    if (is_random) kind = Takes(args) || (named && Takes(named)) ? Kind::kSpecial : Kind::kPure;
    if (kind == Kind::kSpecial || kind == Kind::kQuestion || (named && Writes(named)))
      return Relay(mode, function, nb::none(), args, kwargs);
    nb::object result;
    try {
      result = RunAsCaller(mode, function, args, named);
    } catch (const nb::python_error&) {
      UnlessExiting(mode.attr("note_failure"), function, args, kwargs);
      throw;
    }
    try {
      Consider(mode, function, args, kwargs, result, is_random);
    } catch (const nb::python_error& error) {
      UnlessExiting(mode.attr("fail"), error.value());
    }
    return result;
  }

  // Makes an entry. With `copies`, a small tensor that it is given is copied.
  nb::object Add(nb::handle mode, nb::handle function, nb::handle args, nb::handle kwargs,
                 bool copies) {
    if (*count_ >= kMaxEntries && position >= next_overflow_) {
      next_overflow_ = position + (kMaxEntries / 4);
      UnlessExiting(mode.attr("overflow"));
    }
    const nb::object keep = mode.attr("keep");
    const nb::object named = kwargs.is_none() ? nb::dict() : Refer(keep, kwargs, copies, 0);
    const nb::object arguments = nb::make_tuple(Refer(keep, args, copies, 0), named);
    auto entry = std::make_unique<Entry>();
    entry->count = count_;
    ++*count_;
    entry->function = nb::borrow(function);
    entry->arguments = arguments;
    entry->grad_enabled = torch_.is_grad_enabled().is(Py_True);
    entry->autocast = torch_.is_autocast_enabled().is(Py_True)
                          ? UnlessExiting(mode.attr("autocast"))
                          : nb::none();
    if (enters_modules) entry->layer = UnlessExiting(mode.attr("running_layer"));
    entry->order = LoggingOrder::Next(kOrdersPerEntry);
    entry->position = position;
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (; frame && !frame.is_none() && entry->frames.size() < kMaxFrames;
         frame = frame.attr(torch_.back)) {
      PyCodeObject* const code = PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()));
      entry->frames.emplace_back(nb::steal(reinterpret_cast<PyObject*>(code)),
                                 frame.attr(torch_.offset));
    }
    return nb::cast(entry.release(), nb::rv_policy::take_ownership);
  }

  // From now on the tensor stands for the entry's result of that number.
  void Note(nb::handle entry, size_t number, nb::handle tensor, Grade grade) {
    const nb::object reference = nb::weakref(tensor, on_death_);
    Forget(tensor);
    const nb::object result = nb::cast(Result{.entry = nb::borrow(entry),
                                              .tensor = reference,
                                              .number = number,
                                              .version = VersionOf(tensor),
                                              .grade = grade});
    table_->tensors[reference.ptr()] = tensor.ptr();
    table_->slots[tensor.ptr()] = {.result = result,
                                   .reference = reference.ptr(),
                                   .order = nb::cast<const Entry&>(entry).order,
                                   .is_bad = grade == Grade::kBad,
                                   .tied = {}};
  }

  nb::object ResultOf(nb::handle tensor) const {
    const auto found = table_->slots.find(tensor.ptr());
    return found == table_->slots.end() ? nb::none() : found->second.result;
  }

  // Keeps an entry for as long as the tensor is a result.
  void Tie(nb::handle tensor, nb::object entry) {
    if (const auto found = table_->slots.find(tensor.ptr()); found != table_->slots.end())
      found->second.tied.push_back(std::move(entry));
  }

  void Forget(nb::handle tensor) {
    if (const auto found = table_->slots.find(tensor.ptr()); found != table_->slots.end())
      table_->Erase(found->second.reference);
  }

  // Forgets the results from before that order.
  void Cut(uint64_t order, bool spares_bad) {
    std::vector<PyObject*> references;
    for (const auto& [tensor, slot] : table_->slots) {
      if (slot.order < order && !(spares_bad && slot.is_bad)) references.push_back(slot.reference);
    }
    for (PyObject* reference : references) table_->Erase(reference);
  }

  std::vector<nb::object> Results() const {
    std::vector<nb::object> results;
    results.reserve(table_->slots.size());
    for (const auto& [tensor, slot] : table_->slots) results.push_back(slot.result);
    return results;
  }

  // For a function's result, `args` are that function's. If the result has no gradient and is a
  // view of an argument, it is not read, since its base answers for it.
  Grade GradeOf(nb::handle mode, nb::handle tensor, nb::handle args = {}) const {
    const auto& reader = nb::cast<const TorchReader&>(torch_.reader);
    const auto ask = [&] {
      return static_cast<Grade>(nb::cast<int>(UnlessExiting(mode.attr("grade"), tensor)));
    };
    if (!reader.IsPlain(tensor)) return ask();
    const nb::object dtype = tensor.attr(torch_.dtype);
    if (!Is(dtype, torch_.is_float) && !Is(dtype, torch_.is_complex)) return Grade::kFinite;
    const bool is_here = Is(tensor, torch_.is_cpu);
    if (!is_here && Is(tensor, torch_.is_meta)) return Grade::kFinite;
    if (HasHistory(tensor)) return Grade::kHasGradient;
    if (args && IsViewOfOne(tensor, args)) return Grade::kFinite;
    if (!is_here) return Grade::kUnread;
    // Memory that a file has lent may be far larger than what the job will ever read of it.
    const bool is_large = nb::cast<int64_t>(tensor.attr(torch_.numel)()) > kLargeElements;
    if (is_large && args && UnlessExiting(mode.attr("is_lent"), tensor).is(Py_True))
      return Grade::kFinite;
    const std::optional<Stats> stats = reader.PlainStatsOf(tensor, /*with_squares=*/false);
    if (!stats) return ask();
    return stats->counts.nonfinite() > 0 ? Grade::kBad : Grade::kFinite;
  }

  // Whether a tensor in the value is a result or a view of one, or needs a gradient.
  bool Takes(nb::handle value, int nesting = 0) const {
    PyObject* const x = value.ptr();
    if (IsTensor(value)) {
      return IsOnTape(value) ||
             (Is(value, torch_.requires_grad) && torch_.is_grad_enabled().is(Py_True));
    }
    if (PyDict_Check(x)) return Takes(nb::borrow<nb::dict>(value).values(), nesting);
    if (nesting == kMaxNesting || !(PyTuple_Check(x) || PyList_Check(x))) return false;
    for (const nb::handle item : value) {
      if (Takes(item, nesting + 1)) return true;
      if (nesting > 0 && PyFloat_Check(item.ptr())) break;  // It is a list of data.
    }
    return false;
  }

  bool is_listening = false;
  bool is_in_function = false;
  bool has_read_gradient = false;
  bool enters_modules = false;
  bool has_loss = false;            // The mode holds one that may be bad.
  bool tells_of_gradients = false;  // The mode's `before_gradient` hears of each such entry.
  bool tells_of_questions = false;  // The mode's `before` takes each of them.
  uint64_t position = 0;

 private:
  struct Slot {
    nb::object result;
    PyObject* reference = nullptr;
    uint64_t order = 0;
    bool is_bad = false;
    std::vector<nb::object> tied;
  };
  struct Table {
    void Erase(PyObject* reference) {
      // Freeing a slot may free tensors, which erase their own. So it is taken out first.
      if (const auto tensor = tensors.extract(reference)) {
        const auto slot = slots.extract(tensor.mapped());
      }
    }

    absl::flat_hash_map<PyObject*, Slot> slots;         // By tensor.
    absl::flat_hash_map<PyObject*, PyObject*> tensors;  // By weak reference.
  };

  static bool Is(nb::handle value, nb::handle attribute) {
    return value.attr(attribute).is(Py_True);
  }

  bool IsBad(nb::handle tensor) const {
    const auto found = table_->slots.find(tensor.ptr());
    return found != table_->slots.end() && found->second.is_bad;
  }

  // Whether the tensor is a result or a view of one, or has a gradient that a whole call made.
  bool IsOnTape(nb::handle tensor) const {
    if (table_->slots.contains(tensor.ptr())) return true;
    return nb::cast<const TorchReader&>(torch_.reader).IsPlain(tensor) &&
           (table_->slots.contains(nb::object(tensor.attr(torch_.base)).ptr()) ||
            HasHistory(tensor));
  }

  // A function such as einsum returns a view of a tensor that it has made itself.
  bool IsViewOfOne(nb::handle tensor, nb::handle args) const {
    const nb::object base = tensor.attr(torch_.base);
    if (base.is_none()) return false;
    const auto& reader = nb::cast<const TorchReader&>(torch_.reader);
    const auto is_viewed = [&](nb::handle one) {
      return reader.IsPlain(one) && (one.is(base) || one.attr(torch_.base).is(base)) &&
             one.attr(torch_.dtype).is(tensor.attr(torch_.dtype));
    };
    return nb::len(args) == 0 || std::ranges::any_of(nb::borrow<nb::tuple>(args), is_viewed);
  }

  // Autograd refuses to say this of a view from no_grad whose base has since been written.
  bool HasHistory(nb::handle tensor) const {
    try {
      return !Is(tensor, torch_.is_leaf);
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_RuntimeError)) return false;
      throw;
    }
  }

  bool IsTensor(nb::handle value) const {
    auto* const type = reinterpret_cast<PyTypeObject*>(torch_.tensor_type.ptr());
    return PyType_IsSubtype(Py_TYPE(value.ptr()), type) != 0;
  }

  // A tensor from inference mode has no version, and a subclass would run its own code.
  int64_t VersionOf(nb::handle tensor) const {
    const bool has_version = nb::cast<const TorchReader&>(torch_.reader).IsPlain(tensor) &&
                             !tensor.attr(torch_.is_inference)().is(Py_True);
    return has_version ? nb::cast<int64_t>(tensor.attr(torch_.version)) : 0;
  }

  Kind KindOf(nb::handle function) const {
    PyObject* const known = PyDict_GetItem(torch_.kinds.ptr(), function.ptr());
    const nb::object kind =
        known != nullptr ? nb::borrow(known) : UnlessExiting(torch_.kinds.attr("add"), function);
    return static_cast<Kind>(PyLong_AsLong(kind.ptr()));
  }

  bool Writes(nb::handle kwargs) const {
    PyObject* const out = PyDict_GetItem(kwargs.ptr(), torch_.out.ptr());
    return (out != nullptr && out != Py_None) ||
           PyDict_GetItem(kwargs.ptr(), torch_.inplace.ptr()) == Py_True;
  }

  // A function that is written in Python gets a frame that looks like its caller's.
  nb::object RunAsCaller(nb::handle mode, nb::handle function, nb::handle args,
                         nb::handle kwargs) const {
    if (!function.type().is(torch_.function_type)) return Call(function, args, kwargs);
    const nb::object named = kwargs ? nb::borrow(kwargs) : nb::dict();
    const nb::object caller = UnlessExiting(mode.attr("caller"));
    return UnlessExiting(caller, function, args, named);
  }

  void Consider(nb::handle mode, nb::handle function, nb::handle args, nb::handle kwargs,
                nb::handle result, bool is_random) {
    const bool is_many = PyTuple_Check(result.ptr()) || PyList_Check(result.ptr());
    nb::object entry;
    size_t number = 0;
    const auto consider = [&](nb::handle tensor) {
      if (!IsTensor(tensor)) return false;
      const size_t own_number = number++;
      const bool is_argument = nb::len(args) > 0 && tensor.is(PyTuple_GetItem(args.ptr(), 0));
      const Grade grade = is_argument ? Grade::kFinite : GradeOf(mode, tensor, args);
      // A device's constants and random numbers are given, like those in main memory.
      const bool is_given = grade == Grade::kUnread && (is_random || !HasTensor(args));
      if (grade == Grade::kFinite || is_given) return true;
      if (!entry) {
        if (grade == Grade::kHasGradient && tells_of_gradients)
          UnlessExiting(mode.attr("before_gradient"), args);
        entry = Add(mode, function, args, kwargs, grade == Grade::kBad);
      }
      Note(entry, own_number, tensor, grade);
      if (grade == Grade::kBad) UnlessExiting(mode.attr("note_bad"), tensor);
      if (grade == Grade::kHasGradient) NoteIfLoss(mode, tensor);
      return true;
    };
    if (!is_many) {
      consider(result);
      return;
    }
    for (const nb::handle item : result) {
      if (!consider(item) && number == 0) break;
    }
  }

  void NoteIfLoss(nb::handle mode, nb::handle tensor) const {
    const auto& reader = nb::cast<const TorchReader&>(torch_.reader);
    if (!reader.IsPlain(tensor) || nb::cast<int64_t>(tensor.attr(torch_.numel)()) != 1) return;
    const std::optional<Stats> stats = reader.PlainStatsOf(tensor, /*with_squares=*/false);
    const bool may_be_bad = !stats || stats->counts.nonfinite() > 0;
    if (may_be_bad || has_loss)
      UnlessExiting(mode.attr("note_loss"), may_be_bad ? tensor : nb::handle(Py_None));
  }

  bool HasTensor(nb::handle args) const {
    return std::ranges::any_of(nb::borrow<nb::tuple>(args), [&](nb::handle one) {
      const bool is_many =
          (PyTuple_Check(one.ptr()) || PyList_Check(one.ptr())) && nb::len(one) > 0;
      return IsTensor(is_many ? nb::object(one[0]) : nb::borrow(one));
    });
  }

  // Returns a copy of the value with a stand-in for each tensor. `keep` makes each, except for a
  // result that is not bad. NumPy may have written over a bad one.
  nb::object Refer(nb::handle keep, nb::handle value, bool copies, int nesting) const {
    PyObject* const x = value.ptr();
    if (x == Py_None || x == Py_Ellipsis || PyLong_Check(x) || PyFloat_Check(x) ||
        PyUnicode_Check(x) || PySlice_Check(x)) {
      return nb::borrow(value);
    }
    if (const nb::object result = ResultOf(value); !result.is_none()) {
      const auto& known = nb::cast<const Result&>(result);
      if (known.grade != Grade::kBad && known.version == VersionOf(value)) return result;
    }
    if (PyDict_CheckExact(x) && nesting == 0) {
      nb::dict items;
      for (const auto [key, item] : nb::borrow<nb::dict>(value))
        items[key] = Refer(keep, item, copies, nesting + 1);
      return items;
    }
    const bool is_sequence = PyTuple_CheckExact(x) || PyList_CheckExact(x);
    if (!is_sequence || nesting == kMaxNesting || PyObject_Size(x) > kMaxItems)
      return UnlessExiting(keep, value, nb::bool_(copies));
    nb::list items;
    for (const nb::handle item : value) items.append(Refer(keep, item, copies, nesting + 1));
    return PyList_CheckExact(x) ? nb::object(items) : nb::tuple(items);
  }

  Torch torch_;
  std::shared_ptr<Table> table_ = std::make_shared<Table>();
  std::shared_ptr<size_t> count_ = std::make_shared<size_t>(0);
  nb::object on_death_;
  uint64_t next_overflow_ = 0;
  std::thread::id thread_ = std::this_thread::get_id();
};

// The callback of the function mode, whose attribute `tape` is a Tape.
nb::object Record(nb::handle mode, nb::handle function, nb::handle /*types*/, nb::handle args,
                  nb::handle kwargs) {
  static PyObject* const kTape = PyUnicode_InternFromString("tape");
  const nb::object tape = mode.attr(kTape);
  return nb::cast<Tape&>(tape).Run(mode, function, nb::tuple(args), kwargs);
}

}  // namespace

void DefineTape(nb::module_& module) {
  nb::class_<Entry>(module, "Entry", nb::is_weak_referenceable())
      .def_ro("function", &Entry::function)
      .def_ro("arguments", &Entry::arguments)
      .def_ro("autocast", &Entry::autocast)
      .def_rw("rng", &Entry::rng, nb::arg().none())
      .def_rw("call", &Entry::call, nb::arg().none())
      .def_ro("layer", &Entry::layer)
      .def_ro("frames", &Entry::frames)
      .def_ro("order", &Entry::order)
      .def_ro("position", &Entry::position)
      .def_ro("grad_enabled", &Entry::grad_enabled);
  nb::class_<Result>(module, "Result")
      .def_ro("entry", &Result::entry)
      .def_ro("tensor", &Result::tensor)
      .def_ro("number", &Result::number)
      .def_ro("version", &Result::version)
      .def_prop_ro("grade", [](const Result& result) { return static_cast<int>(result.grade); })
      .def_rw("field", &Result::field);
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<nb::handle>())
      .def("add", &Tape::Add, "mode"_a, "function"_a.none(), "args"_a, "kwargs"_a.none(),
           "copies"_a = false)
      .def("note", [](Tape& tape, nb::handle entry, size_t number, nb::handle tensor,
                      int grade) { tape.Note(entry, number, tensor, static_cast<Grade>(grade)); })
      .def("grade_of",
           [](const Tape& tape, nb::handle mode, nb::handle tensor) {
             return static_cast<int>(tape.GradeOf(mode, tensor));
           })
      .def("result_of", &Tape::ResultOf, nb::arg().none())
      .def("takes", [](const Tape& tape, nb::handle value) { return tape.Takes(value); })
      .def("tie", &Tape::Tie)
      .def("forget", &Tape::Forget, nb::arg().none())
      .def("cut", &Tape::Cut, "order"_a, "spares_bad"_a)
      .def("results", &Tape::Results)
      .def_rw("is_listening", &Tape::is_listening)
      .def_ro("is_in_function", &Tape::is_in_function)
      .def_rw("enters_modules", &Tape::enters_modules)
      .def_rw("has_loss", &Tape::has_loss)
      .def_rw("has_read_gradient", &Tape::has_read_gradient)
      .def_rw("tells_of_gradients", &Tape::tells_of_gradients)
      .def_rw("tells_of_questions", &Tape::tells_of_questions)
      .def_rw("position", &Tape::position);
  module.def("record", Record, "mode"_a, "function"_a, "types"_a, "args"_a = nb::tuple(),
             "kwargs"_a = nb::none());
  module.attr("ORDERS_PER_ENTRY") = kOrdersPerEntry;
}

}  // namespace summaryd::python
