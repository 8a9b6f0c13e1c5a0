#include <cmath>

#include "runtime/base/text.h"
#include "runtime/python/binding.h"
#include "runtime/watch/watcher.h"

namespace summaryd::python {
namespace {

// PyTorch's own numbers for its types are not public, so Python passes an index into this.
constexpr std::array kFloatTypes = {DataType::kFloat32, DataType::kBFloat16, DataType::kFloat16,
                                    DataType::kFloat64};

std::optional<StatsTuple> Look(Trace* trace, uint32_t site, const TensorView& view) {
  Stats stats;
  {
    std::optional<ReleasedGil> released;
    if (ElementCount(view) >= int64_t{1} << 22U) released.emplace();
    stats = CheckFinite(view);
  }
  if (stats.counts.nonfinite() > 0) return ToTuple(stats);
  if (trace != nullptr) trace->NoteFinite(site, stats.magnitude());
  return std::nullopt;
}

// Reads a tensor in place, from its address. With no strides it is dense. Gives None if it is
// finite.
std::optional<StatsTuple> Check(Trace* trace, uint32_t site, uintptr_t address, size_t type,
                                const std::vector<int64_t>& shape,
                                const std::optional<std::vector<int64_t>>& strides) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how PyTorch gives it
  TensorView view = {.data = reinterpret_cast<const void*>(address),
                     .type = kFloatTypes.at(type),
                     .dimensions = {}};
  const auto width = static_cast<int64_t>(SizeOf(view.type));
  for (size_t i = 0; i < shape.size(); ++i) {
    view.dimensions.push_back(
        {.size = shape[i], .stride_bytes = width * (strides ? strides->at(i) : 1)});
  }
  return Look(trace, site, view);
}

// `about` is the phase, the subject, the dtype, the shape, the op, the source, the order, and
// whether it was exchanged.
using Details =
    std::tuple<int, int, std::string, std::vector<int64_t>, std::string, nb::bytes, uint64_t, bool>;

void AddSighting(Trace& trace, uint32_t site, double unix_seconds, const StatsTuple& numbers,
                 bool uncounted, unsigned given, unsigned from_start, bool evaluating,
                 Details about) {
  const Stats stats = FromTuple(numbers);
  Sighting& sighting = trace.sightings.emplace_back();
  sighting.site = site;
  sighting.unix_seconds = unix_seconds;
  sighting.counts = stats.counts;
  sighting.magnitude = stats.magnitude();
  sighting.given = given;
  sighting.from_start = from_start;
  sighting.evaluating = evaluating;
  Watched& watched = sighting.watched;
  watched.phase = static_cast<Phase>(std::get<0>(about));
  watched.subject = static_cast<Subject>(std::get<1>(about));
  watched.dtype = std::move(std::get<2>(about));
  watched.shape = std::move(std::get<3>(about));
  watched.op = RepairUtf8(std::get<4>(about), 200);
  watched.source = RepairUtf8(ToString(std::get<5>(about)), 600);
  watched.uncounted = uncounted;
  watched.order = std::get<6>(about);
  watched.exchanged = std::get<7>(about);
}

// Gives whether the step did damage, and its cause in words.
std::pair<bool, std::string> Judge(Watcher& watcher, PythonWriter& writer, const Trace& trace,
                                   int64_t step, double unix_seconds, std::optional<double> scale,
                                   bool updated, const nb::callable& save_evidence) {
  const Watcher::Outcome outcome =
      watcher.Judge(trace,
                    {.number = step,
                     .unix_seconds = unix_seconds,
                     .scale = scale,
                     .updated = updated,
                     .attempt = writer.core->AttemptOfStep(step, !watcher.has_judged())},
                    [&] { return ToString(nb::cast<nb::bytes>(UnlessExiting(save_evidence))); });
  writer.core->ReportStep(outcome.findings, step, unix_seconds, outcome.skipped);
  RaiseIfError(writer.core->AddMagnitudes(outcome.rows, unix_seconds));
  return {outcome.harm == Harm::kDamage, outcome.cause};
}

// Gives whether the step has done damage so far, whether the scaler will skip it, and the index of
// the cause.
std::tuple<bool, bool, std::optional<size_t>> Foresee(Watcher& watcher, const Trace& trace,
                                                      bool scaled) {
  const Diagnosis diagnosis = watcher.Foresee(trace, scaled);
  return {diagnosis.harm == Harm::kDamage, diagnosis.skipped, diagnosis.cause};
}

// `ends` has each site's largest value, then the negative of each one's least, and then whether
// each holds NaN. Gives the indexes of those that are not finite.
std::vector<size_t> NoteEnds(Trace& trace, const std::vector<uint32_t>& sites,
                             const std::vector<double>& ends) {
  const size_t count = sites.size();
  if (ends.size() != 3 * count) throw nb::value_error("there must be three numbers for each site");
  std::vector<size_t> bad;
  for (size_t i = 0; i < count; ++i) {
    const double magnitude = std::max(ends[i], ends[count + i]);
    if (magnitude == INFINITY || ends[(2 * count) + i] != 0) {
      bad.push_back(i);
    } else if (magnitude >= 0) {
      trace.NoteFinite(sites[i], magnitude);
    }
  }
  return bad;
}

void Settle(Watcher& watcher, PythonWriter& writer, int64_t step) {
  const double now = UnixSeconds();
  const Watcher::Outcome outcome =
      watcher.Settle({.number = step, .unix_seconds = now, .scale = std::nullopt});
  if (!outcome.findings.empty())
    writer.core->ReportStep(outcome.findings, step, now, /*skipped=*/false);
  RaiseIfError(writer.core->AddMagnitudes(outcome.rows, now));
}

void Tap(PythonWriter& writer, nb::handle tag, const StatsTuple& stats, int64_t step,
         double unix_seconds, bool may_be_mask) {
  RaiseIfError(writer.core->Tap(ToTag(tag), FromTuple(stats), step, unix_seconds, may_be_mask));
}

When Unchecked(int64_t step) {
  return {.step = step, .wall_time_unix_seconds = std::nullopt, .checked = false};
}

void AddUncheckedScalars(PythonWriter& writer,
                         const std::vector<std::pair<std::string, double>>& values, int64_t step) {
  const std::vector<WriterCore::TaggedScalar> scalars(values.begin(), values.end());
  RaiseIfError(writer.core->AddScalars(scalars, Unchecked(step)));
}

void AddUncheckedImage(PythonWriter& writer, nb::handle tag, nb::handle pixels,
                       std::string_view format, int64_t step) {
  RaiseIfError(
      writer.core->AddImage(ToTag(tag), Array(tag, pixels).view(), format, Unchecked(step)));
}

// The stats, the edges and the counts, as a device gives them.
std::tuple<StatsTuple, std::vector<double>, std::vector<uint64_t>> Count(nb::handle tag,
                                                                         nb::handle values) {
  Stats stats;
  Buckets buckets =
      RunOn(Array(tag, values), [&](const TensorView& view) { return CountDefault(view, stats); });
  return {ToTuple(stats), std::move(buckets.edges), std::move(buckets.counts)};
}

StatsTuple CheckArray(nb::handle tag, nb::handle values) {
  return ToTuple(RunOn(Array(tag, values), CheckFinite));
}

}  // namespace

void DefineWatching(nb::module_& module, nb::class_<PythonWriter>& writer_class) {
  nb::class_<Trace> trace(module, "Trace");
  trace.def(nb::init<>()).def("note", &Trace::NoteFinite).def("forget_sightings", [](Trace& self) {
    self.sightings.clear();
  });
  DefineMethod(trace, "add", AddSighting);
  DefineMethod(trace, "note_ends", NoteEnds);
  DefineFunction(module, "check", Check);

  nb::class_<Watcher> watcher(module, "Watcher");
  watcher.def(nb::init<>()).def("site", [](Watcher& self, const nb::bytes& name, int subject) {
    return self.Site(ToString(name), static_cast<Subject>(subject));
  });
  DefineMethod(watcher, "judge", Judge);
  DefineMethod(watcher, "foresee", Foresee);
  DefineMethod(watcher, "settle", Settle);

  DefineFunction(module, "count", Count);
  DefineFunction(module, "check_array", CheckArray);
  DefineMethod(writer_class, "_tap", Tap);
  DefineMethod(writer_class, "_add_unchecked_scalars", AddUncheckedScalars);
  DefineMethod(writer_class, "_add_unchecked_image", AddUncheckedImage);
  writer_class.def("_latest_step", [](PythonWriter& writer) { return writer.core->LatestStep(); })
      .def("_open_watch", [](PythonWriter& writer) { writer.core->OpenWatch(); })
      .def("_close_watch", [](PythonWriter& writer) { writer.core->CloseWatch(); })
      .def("_watch_scaler", [](PythonWriter& writer, bool on) { writer.core->WatchScaler(on); })
      .def("_excuse_held", [](PythonWriter& writer) { writer.core->ExcuseHeld(); })
      .def("_check_stop", [](PythonWriter& writer) { RaiseIfError(writer.core->CheckStop()); });
}

}  // namespace summaryd::python
