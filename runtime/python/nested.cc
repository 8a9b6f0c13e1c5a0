// The one walk through nested values, such as a batch. Its cost follows the tensors that it finds:
// it is bounded in size and depth, survives a cycle, and calls the job's code only for keys.
#include <algorithm>
#include <string>

#include "runtime/python/binding.h"

namespace summaryd::python {
namespace {

using nb::literals::operator""_a;

constexpr size_t kMaxDepth = 12;
constexpr size_t kMaxVisits = 100'000;
// Objects of any class lead on to the whole program, so few are entered one inside another.
constexpr int kMaxObjectDepth = 2;
// A container is left once the items in a row that hold nothing wanted have cost this much.
constexpr int kMaxFruitlessCost = 256;
constexpr int kCostOfContainer = 8;       // A number or a string costs 1.
constexpr Py_ssize_t kMaxColumns = 1024;  // A dict with no more keys than this is never left early.
constexpr size_t kMaxPlainLeaves = 256;

// As in nested.py.
enum class Form : uint8_t { kRecord, kMapping, kObject };

bool IsPlain(nb::handle value) {
  PyObject* const x = value.ptr();
  return x == Py_None || PyLong_Check(x) || PyUnicode_Check(x) || PyBytes_Check(x) ||
         PyFloat_Check(x);
}

// What nested.py supplies for the classes that are not tuples, lists or dicts.
struct Walker {
  // Takes a value, and whether any object may be entered. Returns None, or its Form and fields.
  nb::object open;
  // Takes a container and its changed items by key. Returns a copy with those.
  nb::object rebuild;
};

class Walk {
 public:
  // `kind` is the class, or the tuple of classes, of the leaves that are wanted.
  Walk(const Walker& walker, nb::handle kind, bool enters_objects)
      : walker_(walker), kind_(kind), objects_left_(enters_objects ? kMaxObjectDepth : 0) {}

  // Calls `on_leaf` with each wanted leaf, and `on_plain` with each other number or string. Where
  // `on_leaf` returns an object, the result is a copy of `value` with that object in the leaf's
  // place.
  template <typename OnLeaf, typename OnPlain>
  nb::object Visit(nb::handle value, const OnLeaf& on_leaf, const OnPlain& on_plain) {
    ++visits_;
    // Every value is an `object`, so with that kind only what cannot be entered is a leaf.
    const bool wants_all = kind_.is(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
    if (wants_all ? IsPlain(value) : IsA(value, kind_)) return Found(value, on_leaf);
    if (IsPlain(value)) {
      on_plain(value);
      return {};
    }
    const auto is_this = [&](const Level& level) { return level.container.is(value); };
    if (path_.size() == kMaxDepth || std::ranges::any_of(path_, is_this)) return {};

    PyObject* const x = value.ptr();
    if (PyTuple_Check(x) || PyList_Check(x) || PyDict_Check(x))
      return Enter(value, value, Form::kRecord, on_leaf, on_plain);
    const nb::object opened = UnlessExiting(walker_.open, value, objects_left_ > 0);
    if (opened.is_none()) return wants_all ? Found(value, on_leaf) : nb::object();
    const auto form = static_cast<Form>(nb::cast<int>(opened[0]));
    return Enter(value, nb::object(opened[1]), form, on_leaf, on_plain);
  }

  // The path of the leaf that is being visited, such as batch.images[0].
  nb::str Name(std::string name) const {
    for (const Level& level : path_) {
      if (!level.key) {
        name += "[" + std::to_string(level.index) + "]";
      } else if (level.is_named) {
        const nb::object text = IsPlain(level.key) ? nb::str(level.key) : KeyText(level);
        name += (name.empty() ? "" : ".") +
                ToString(nb::cast<nb::bytes>(text.attr("encode")("utf-8", "replace")));
      }
    }
    return nb::str(name.data(), name.size());
  }

 private:
  struct Level {
    nb::handle container;
    nb::object key;  // Unset in a sequence.
    size_t index = 0;
    bool is_named = true;
  };

  static bool IsA(nb::handle value, nb::handle kind) {
    if (PyTuple_Check(kind.ptr())) {
      return std::ranges::any_of(nb::borrow<nb::tuple>(kind),
                                 [&](nb::handle one) { return IsA(value, one); });
    }
    return PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(kind.ptr())) != 0;
  }

  // A key such as a tuple or an enumerator has a readable text. A key that has none goes by number.
  static nb::str KeyText(const Level& level) {
    try {
      return nb::str(level.key);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return nb::str(std::to_string(level.index).c_str());
    }
  }

  template <typename OnLeaf>
  nb::object Found(nb::handle leaf, const OnLeaf& on_leaf) {
    ++found_;
    const nb::object replacement = on_leaf(leaf);
    return replacement.is(leaf) ? nb::object() : replacement;
  }

  // Moves the level on to the item at its index. Returns an unset object after the last one.
  static nb::object ItemAt(nb::handle items, Level& level, Py_ssize_t& dict_position) {
    PyObject* const x = items.ptr();
    const auto index = static_cast<Py_ssize_t>(level.index);
    if (PyTuple_Check(x))
      return nb::borrow(index < PyTuple_Size(x) ? PyTuple_GetItem(x, index) : nullptr);
    if (PyList_Check(x))
      return nb::borrow(index < PyList_Size(x) ? PyList_GetItem(x, index) : nullptr);
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    if (PyDict_Next(x, &dict_position, &key, &item) == 0) return {};
    level.key = nb::borrow(key);
    return nb::borrow(item);
  }

  template <typename OnLeaf, typename OnPlain>
  nb::object Enter(nb::handle container, nb::handle items, Form form, const OnLeaf& on_leaf,
                   const OnPlain& on_plain) {
    std::optional<nb::dict> changes;
    Py_ssize_t dict_position = 0;
    objects_left_ -= static_cast<int>(form == Form::kObject);
    path_.push_back({.container = container, .key = {}});
    const bool has_columns = form != Form::kObject && PyDict_Check(items.ptr()) &&
                             PyDict_Size(items.ptr()) <= kMaxColumns;
    for (int fruitless = 0; (has_columns || fruitless < kMaxFruitlessCost) && visits_ < kMaxVisits;
         ++path_.back().index) {
      const nb::object item = ItemAt(items, path_.back(), dict_position);
      if (!item) break;
      // A mapping's keys are those of the dict that it wraps, so that attribute gets no name.
      path_.back().is_named = form != Form::kMapping || !PyDict_Check(item.ptr());
      const size_t found_before = found_;
      if (const nb::object changed = Visit(item, on_leaf, on_plain)) {
        const Level& level = path_.back();
        if (!changes) changes.emplace();
        (*changes)[level.key ? level.key : nb::object(nb::int_(level.index))] = changed;
      }
      fruitless = found_ > found_before ? 0 : fruitless + (IsPlain(item) ? 1 : kCostOfContainer);
    }
    path_.pop_back();
    objects_left_ += static_cast<int>(form == Form::kObject);
    if (!changes) return {};
    return UnlessExiting(walker_.rebuild, container, *changes);
  }

  const Walker& walker_;
  nb::handle kind_;
  int objects_left_;
  std::vector<Level> path_;
  size_t visits_ = 0;
  size_t found_ = 0;
};

void Ignore(nb::handle /*plain*/) {}

nb::list Find(const Walker& walker, nb::handle value, nb::handle kind, bool objects) {
  nb::list found;
  const auto add = [&](nb::handle leaf) {
    found.append(leaf);
    return nb::object();
  };
  Walk(walker, kind, objects).Visit(value, add, Ignore);
  return found;
}

nb::list Leaves(const Walker& walker, nb::handle value, const std::string& name, nb::handle kind,
                bool objects) {
  nb::list named;
  Walk walk(walker, kind, objects);
  const auto add = [&](nb::handle leaf) {
    named.append(nb::make_tuple(walk.Name(name), leaf));
    return nb::object();
  };
  size_t plain = 0;
  walk.Visit(value, add, [&](nb::handle leaf) {
    if (plain++ < kMaxPlainLeaves) add(leaf);
  });
  return named;
}

nb::object Replace(const Walker& walker, nb::handle function, nb::handle value, nb::handle kind,
                   bool objects) {
  const auto replace = [&](nb::handle leaf) { return UnlessExiting(function, leaf); };
  const nb::object changed = Walk(walker, kind, objects).Visit(value, replace, Ignore);
  return changed ? changed : nb::borrow(value);
}

}  // namespace

void DefineNested(nb::module_& module) {
  nb::class_<Walker>(module, "Walker")
      .def(nb::init<nb::object, nb::object>())
      .def("find", Find, "value"_a.none(), "kind"_a, "objects"_a = false)
      .def("leaves", Leaves, "value"_a.none(), "name"_a, "kind"_a, "objects"_a = false)
      .def("replace", Replace, "function"_a, "value"_a.none(), "kind"_a, "objects"_a = false);
}

}  // namespace summaryd::python
