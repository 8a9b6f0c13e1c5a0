// The walks over a model's weights and gradients that every step makes.
#include "absl/container/flat_hash_map.h"
#include "runtime/python/torch_tensors.h"

namespace summaryd::python {
namespace {

// Takes a list of `Weight`, as in model.py. Returns each that still exists, with its tensor.
nb::list LookUpWeights(const nb::list& weights) {
  static const nb::handle kOwner = Interned("owner").release();
  static const nb::handle kKey = Interned("key").release();
  static const nb::handle kParameters = Interned("_parameters").release();
  nb::list found;
  for (const nb::handle weight : weights) {
    const nb::object key = weight.attr(kKey);
    const nb::object owner = weight.attr(kOwner)();
    if (owner.is_none()) continue;
    const nb::object own = key.is_none() ? key : owner.attr(kParameters);
    const nb::object tensor = PyDict_Check(own.ptr())
                                  ? nb::borrow(PyDict_GetItem(own.ptr(), key.ptr()))
                                  : UnlessExiting(weight.attr("look_up"));
    if (tensor && !tensor.is_none()) found.append(nb::make_tuple(weight, tensor));
  }
  return found;
}

// Remembers which gradients a step has checked.
class SeenGradients {
 public:
  // Returns whether it has changed since it was last noted.
  bool Note(uint32_t site, nb::handle gradient) {
    static const nb::handle kVersion = Interned("_version").release();
    static const nb::handle kIsInference = Interned("is_inference").release();
    const bool has_version = !UnlessExiting(gradient.attr(kIsInference)).is(Py_True);
    const int64_t version = has_version ? nb::cast<int64_t>(gradient.attr(kVersion)) : -1;
    Seen& seen = seen_[site];
    if (seen.tensor && seen.tensor().is(gradient) && seen.version == version) return false;
    seen = {.tensor = nb::weakref(gradient), .version = version};
    return true;
  }

  // Takes pairs of a `Weight` and its tensor. Returns the gradients that have changed, or with
  // `again` all, and their sites. The last weight comes first, as in the backward pass.
  std::pair<nb::list, nb::list> Take(const nb::list& weights, bool again) {
    static const nb::handle kIsLeaf = Interned("is_leaf").release();
    static const nb::handle kGrad = Interned("grad").release();
    static const nb::handle kSite = Interned("gradient").release();
    static const nb::handle kNumber = Interned("number").release();
    std::pair<nb::list, nb::list> taken;
    for (size_t i = weights.size(); i-- > 0;) {
      const nb::object pair = weights[i];
      const nb::object tensor = pair[1];
      if (!tensor.attr(kIsLeaf).is(Py_True)) continue;
      const nb::object gradient = tensor.attr(kGrad);
      const nb::object site = pair[0].attr(kSite);
      if (!gradient.is_none() &&
          (Note(nb::cast<uint32_t>(site.attr(kNumber)), gradient) || again)) {
        taken.first.append(gradient);
        taken.second.append(site);
      }
    }
    return taken;
  }

 private:
  struct Seen {
    nb::object tensor;  // A weak reference.
    int64_t version = 0;
  };
  absl::flat_hash_map<uint32_t, Seen> seen_;
};

}  // namespace

void DefineTorchWeights(nb::module_& module) {
  module.def("look_up_weights", LookUpWeights);
  nb::class_<SeenGradients>(module, "SeenGradients")
      .def(nb::init<>())
      .def("note", &SeenGradients::Note)
      .def("take", &SeenGradients::Take);
}

}  // namespace summaryd::python
