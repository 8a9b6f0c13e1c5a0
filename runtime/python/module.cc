// The extension module summaryd._native.
#include <algorithm>
#include <cmath>

#include "runtime/base/names.h"
#include "runtime/base/status.h"
#include "runtime/numerics/default_buckets.h"
#include "runtime/python/binding.h"

namespace summaryd::python {
namespace {

using nb::literals::operator""_a;

// For a logging call that waits, for room in the spool or for an alert. If a signal handler raises,
// its exception stays set, and RaiseIfError() throws it.
void WaitWithoutGil(summaryd::Wait wait) {
  const PyGILState_STATE before =
      UnlessExiting(PyGILState_Ensure);  // The call may have released it.
  {
    bool raised = false;
    ReleasedGil released;
    wait([&] { return raised = raised || released.SignalRaised(); });
  }
  ShowCellLines();
  PyGILState_Release(before);
}

void Open(PythonWriter* self, const nb::bytes& log_dir, const nb::bytes& comment,
          const nb::bytes& address, const nb::bytes& run, std::optional<int64_t> rank,
          std::optional<int64_t> purge_step, const nb::bytes& filename_suffix,
          const nb::bytes& program, const nb::bytes& subrun) {
  auto writer = WriterCore::Create({.log_dir = ToString(log_dir),
                                    .comment = ToString(comment),
                                    .address = ToString(address),
                                    .run = ToString(run),
                                    .rank = rank,
                                    .purge_step = purge_step,
                                    .filename_suffix = ToString(filename_suffix),
                                    .program = ToString(program),
                                    .subrun = ToString(subrun)});
  RaiseIfError(writer.status());
  new (self) PythonWriter{.core = *std::move(writer)};
}

void AddScalar(PythonWriter& writer, nb::handle tag, nb::handle value, nb::handle step,
               nb::handle walltime, bool new_style) {
  const std::string_view name = ToTag(tag);
  const double number = ToScalar(tag, value, "value");
  const When when = ToWhen(tag, step, walltime);
  const auto encode = [&](const Point& point) {
    return EncodeScalar(point, number, /*new_style=*/true);
  };
  RaiseIfError(new_style ? writer.core->Add(name, Reading::Of(number), when, encode)
                         : writer.core->AddScalar(name, number, when));
}

// With `main_tag`, each goes to a sub-run of its own. False, with nothing logged, if a value is on
// a device.
bool AddScalars(PythonWriter& writer, const nb::dict& values, nb::handle step, nb::handle walltime,
                nb::handle main_tag) {
  if (is_replaying) return true;  // Open no sub-run, and defer no value.
  // Converting a value runs Python code, which could change the dict and free its keys.
  const auto items = nb::steal<nb::dict>(PyDict_Copy(values.ptr()));
  std::vector<WriterCore::TaggedScalar> scalars;
  scalars.reserve(items.size());
  nb::handle some_tag = main_tag;
  for (const auto [tag, value] : items) {
    if (IsOnDevice(value)) return false;
    scalars.emplace_back(ToTag(tag), 0).second = ToScalar(tag, value, "value");
    some_tag = tag;
  }
  if (scalars.empty()) return true;
  When when = ToWhen(some_tag, step, walltime);
  if (main_tag.is_none()) {
    RaiseIfError(writer.core->AddScalars(scalars, when));
    return true;
  }
  const std::string_view tag = ToTag(main_tag);
  RaiseIfError(CheckTag(tag));
  if (!when.wall_time_unix_seconds) when.wall_time_unix_seconds = UnixSeconds();
  std::string prefix = std::string(tag) + "_";
  std::ranges::replace(prefix, '/', '_');
  std::vector<WriterCore*> subruns;
  for (const auto& [key, value] : scalars) {
    const absl::StatusOr<WriterCore*> subrun = writer.core->SubRun(prefix + std::string(key));
    if (!subrun.ok()) RaiseIfError(About(tag, subrun.status()));
    subruns.push_back(*subrun);
  }
  absl::Status status;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const absl::Status result = subruns[i]->AddScalar(tag, scalars[i].second, when);
    if (absl::IsCancelled(result)) RaiseIfError(result);
    status.Update(result);
  }
  RaiseIfError(status);
  return true;
}

void AddHistogram(PythonWriter& writer, nb::handle tag, nb::handle values, nb::handle step,
                  nb::handle walltime, std::vector<double> edges, int64_t equal_count,
                  int64_t max_bins) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  const Bins bins = {.edges = std::move(edges), .equal_count = equal_count, .max_bins = max_bins};
  RaiseIfError(RunOn(Array(tag, values), [&](const TensorView& view) {
    return writer.core->AddHistogram(name, view, bins, when);
  }));
}

void AddCountedHistogram(PythonWriter& writer, nb::handle tag, const Stats& stats,
                         std::vector<double> edges, std::vector<uint64_t> counts, int64_t max_bins,
                         nb::handle step, nb::handle walltime, bool checked) {
  if (edges.size() < 2 || counts.size() != edges.size() + 1) throw nb::value_error("bad buckets");
  const Histogram histogram =
      HistogramOf(stats, {.edges = std::move(edges), .counts = std::move(counts)}, max_bins);
  When when = ToWhen(tag, step, walltime);
  when.checked = checked;
  RaiseIfError(writer.core->AddHistogram(ToTag(tag), histogram, when));
}

void AddRawHistogram(PythonWriter& writer, nb::handle tag, const Stats& stats,
                     std::vector<double> limits, std::vector<double> counts, nb::handle step,
                     nb::handle walltime) {
  const Histogram histogram =
      RawHistogram({.stats = stats, .limits = std::move(limits), .counts = std::move(counts)});
  RaiseIfError(writer.core->AddHistogram(ToTag(tag), histogram, ToWhen(tag, step, walltime)));
}

void AddImage(PythonWriter& writer, nb::handle tag, nb::handle pixels, nb::handle step,
              nb::handle walltime, std::string_view format, const std::optional<Stats>& original) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  RaiseIfError(RunOn(Array(tag, pixels), [&](const TensorView& view) {
    return writer.core->AddImage(name, view, format, when, original);
  }));
}

// For a call whose value arrives later: checks its arguments now, and returns its step and time.
std::pair<std::optional<int64_t>, double> CheckCall(nb::handle tag, nb::handle step,
                                                    nb::handle walltime) {
  RaiseIfError(CheckTag(ToTag(tag)));
  const When when = ToWhen(tag, step, walltime);
  const double time = when.wall_time_unix_seconds.value_or(UnixSeconds());
  if (!std::isfinite(time)) RaiseIfError(About(ToTag(tag), Invalid("the wall time is %f", time)));
  return {when.step, time};
}

void CheckEdges(std::string_view tag, std::vector<double> edges, int64_t equal_count) {
  const absl::Status status = CheckBins({.edges = std::move(edges), .equal_count = equal_count});
  if (!status.ok()) RaiseIfError(About(tag, status));
}

void AddText(PythonWriter& writer, nb::handle tag, const nb::bytes& text, nb::handle step,
             nb::handle walltime) {
  const std::string_view name = ToTag(tag);
  RaiseIfError(
      writer.core->AddText(name, {text.c_str(), text.size()}, ToWhen(tag, step, walltime)));
}

// An error's text may hold lone surrogates, which have no UTF-8.
void ReportUnchecked(PythonWriter& writer, const nb::str& what, const nb::str& why, int64_t step) {
  const auto encoded = [](const nb::str& text) {
    return ToString(nb::cast<nb::bytes>(text.attr("encode")("utf-8", "replace")));
  };
  RaiseIfError(writer.core->ReportUnchecked(encoded(what), encoded(why), step));
}

void Alert(PythonWriter& writer, const nb::bytes& text, const nb::bytes& severity) {
  RaiseIfError(writer.core->Alert(ToString(text), ToString(severity)));
}

bool Flush(PythonWriter& writer, double timeout_seconds) {
  bool flushed = false;
  WaitInterruptibly(
      [&](Interrupted interrupted) { flushed = writer.core->Flush(timeout_seconds, interrupted); });
  return flushed;
}

void Close(PythonWriter& writer) {
  WaitInterruptibly([&](Interrupted interrupted) { writer.core->Close(interrupted); });
}

void MakeStats(Stats* self, double nan, double pos_inf, double neg_inf, double size, double min,
               double max, double sum, double sum_squares) {
  const auto whole = [](double count) {
    return count > 0 ? static_cast<uint64_t>(std::min(count, 1e18)) : 0;
  };
  new (self) Stats{.counts = {.nan = whole(nan),
                              .pos_inf = whole(pos_inf),
                              .neg_inf = whole(neg_inf),
                              .size = whole(size)},
                   .min = min,
                   .max = max,
                   .sum = sum,
                   .sum_squares = sum_squares};
}

void Define(nb::module_& module) {
  // Writers that are alive at exit are no leak: Finish() has closed them.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = SUMMARYD_VERSION;
  run_wait = WaitWithoutGil;
  module.def("set_up", [](nb::object lazy, nb::object stopped) {
    lazy_modules = lazy.release();
    stopped_class = stopped.release();
  });

  nb::class_<Stats>(module, "Stats")
      .def("__init__", MakeStats, "nan"_a = 0, "pos_inf"_a = 0, "neg_inf"_a = 0, "size"_a = 0,
           "min"_a = 0, "max"_a = 0, "sum"_a = 0, "sum_squares"_a = 0)
      .def_prop_ro("nan", [](const Stats& stats) { return stats.counts.nan; })
      .def_prop_ro("finite", [](const Stats& stats) { return stats.counts.finite(); })
      .def_prop_ro("size", [](const Stats& stats) { return stats.counts.size; })
      .def_prop_ro("kinds", [](const Stats& stats) { return stats.counts.kinds(); })
      .def_prop_ro("magnitude", &Stats::magnitude)
      .def_ro("min", &Stats::min)
      .def_ro("max", &Stats::max)
      .def_ro("sum", &Stats::sum)
      .def_ro("sum_squares", &Stats::sum_squares);
  nb::class_<PythonWriter>(module, "Writer", nb::type_slots(AddScalarSlots()))
      .def("__init__", Open, "log_dir"_a, "comment"_a, "address"_a, "run"_a, "rank"_a.none(),
           "purge_step"_a.none(), "filename_suffix"_a, "program"_a, "subrun"_a)
      .def_rw("_awaits_device", &PythonWriter::awaits_device);
  DefineFunction(module, "add_scalar", AddScalar);
  DefineFunction(module, "add_scalars", AddScalars);
  DefineFunction(module, "add_histogram", AddHistogram);
  DefineFunction(module, "add_counted_histogram", AddCountedHistogram);
  DefineFunction(module, "add_raw_histogram", AddRawHistogram);
  DefineFunction(module, "add_image", AddImage);
  DefineFunction(module, "add_text", AddText);
  DefineEndings(module);
  DefineNotices(module);
  DefineMedia(module);
  DefineWatching(module);
  DefineTorchTensors(module);
  module.def("purge", [](PythonWriter& writer, int64_t step) { writer.core->Purge(step); })
      .def("alert", Alert)
      .def("flush", Flush)
      .def("close", Close)
      .def("has_address", [](const PythonWriter& writer) { return writer.core->has_address(); })
      .def("rank", [](const PythonWriter& writer) { return writer.core->rank(); })
      .def("log_dir", [](const PythonWriter& writer) {
        return nb::bytes(writer.core->log_dir().data(), writer.core->log_dir().size());
      });

  module.def("report_unchecked", ReportUnchecked, "writer"_a, "what"_a, "why"_a, "step"_a)
      .def(
          "set_replaying", [](bool on) { is_replaying = on; }, "on"_a)
      .def("is_replaying", [] { return is_replaying; });
  DefineFunction(module, "check_call", CheckCall);
  module.def("warn", [](const std::string& text) { Tell("warning: " + text); });
  module.def("check_bins", CheckEdges);
  module.def("default_edges",
             [] { return std::vector(DefaultEdges().begin(), DefaultEdges().end()); });
  module.def("stats", [](nb::handle tag, nb::handle values) {
    return RunOn(Array(tag, values), ComputeStats);
  });
  module.def("local_path", [](const nb::bytes& log_dir) -> std::optional<nb::bytes> {
    const absl::StatusOr<std::string> path = LocalPath(ToString(log_dir));
    if (!path.ok()) return std::nullopt;
    return nb::bytes(path->data(), path->size());
  });
  module.def("tell", [](const std::string& text) { Tell(text); });
}

}  // namespace
}  // namespace summaryd::python

NB_MODULE(_native, module) { summaryd::python::Define(module); }  // NOLINT: nanobind's macro
