// The extension module summaryd._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "runtime/python/add_scalar.h"
#include "runtime/python/arguments.h"
#include "runtime/python/gil.h"
#include "runtime/writer/writer_core.h"

namespace summaryd::python {
namespace {

using nb::literals::operator""_a;

std::string ToString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Releasing the GIL can cost a whole switch interval, so only long work does.
template <typename Work>
void RunOn(const Array& array, const Work& work) {
  constexpr int64_t kManyElements = int64_t{1} << 17U;
  std::optional<ReleasedGil> released;
  if (ElementCount(array.view()) >= kManyElements) released.emplace();
  const absl::Status status = work(array.view());
  released.reset();
  RaiseIfError(status);
}

// Runs `wait` without the GIL. A signal handler that raises, as Ctrl-C's does, ends it.
template <typename Wait>
void WaitInterruptibly(const Wait& wait) {
  bool raised = false;
  {
    ReleasedGil released;
    wait([&] { return raised = raised || released.SignalRaised(); });
  }
  if (raised) throw nb::python_error();
}

void Open(PythonWriter* self, const nb::bytes& log_dir, const nb::bytes& comment,
          const nb::bytes& address, const nb::bytes& run, std::optional<int64_t> rank,
          std::optional<int64_t> purge_step, const nb::bytes& filename_suffix,
          const nb::bytes& program) {
  auto writer = WriterCore::Create({.log_dir = ToString(log_dir),
                                    .comment = ToString(comment),
                                    .address = ToString(address),
                                    .run = ToString(run),
                                    .rank = rank,
                                    .purge_step = purge_step,
                                    .filename_suffix = ToString(filename_suffix),
                                    .program = ToString(program)});
  RaiseIfError(writer.status());
  new (self) PythonWriter{.core = *std::move(writer)};
}

void AddHistogram(PythonWriter& writer, nb::handle tag, nb::handle values, nb::handle step,
                  nb::handle walltime, std::vector<double> edges, int64_t equal_count,
                  int64_t max_bins) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  const Bins bins = {.edges = std::move(edges), .equal_count = equal_count, .max_bins = max_bins};
  RunOn(Array(tag, values),
        [&](const TensorView& view) { return writer.core->AddHistogram(name, view, bins, when); });
}

void AddImage(PythonWriter& writer, nb::handle tag, nb::handle pixels, nb::handle step,
              nb::handle walltime, std::string_view format) {
  const std::string_view name = ToTag(tag);
  const When when = ToWhen(tag, step, walltime);
  RunOn(Array(tag, pixels),
        [&](const TensorView& view) { return writer.core->AddImage(name, view, format, when); });
}

void AddText(PythonWriter& writer, nb::handle tag, const nb::bytes& text, nb::handle step,
             nb::handle walltime) {
  const std::string_view name = ToTag(tag);
  RaiseIfError(
      writer.core->AddText(name, {text.c_str(), text.size()}, ToWhen(tag, step, walltime)));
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

void Define(nb::module_& module) {
  // Writers that are alive at exit are no leak: Finish() has closed them.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = SUMMARYD_VERSION;

  nb::class_<PythonWriter>(module, "Writer", nb::type_slots(AddScalarSlots()))
      .def("__init__", Open, "log_dir"_a, "comment"_a, "address"_a, "run"_a, "rank"_a.none(),
           "purge_step"_a.none(), "filename_suffix"_a, "program"_a)
      .def("_add_histogram", AddHistogram, "tag"_a.none(), "values"_a.none(), "step"_a.none(),
           "walltime"_a.none(), "edges"_a, "equal_count"_a, "max_bins"_a)
      .def("_add_image", AddImage, "tag"_a.none(), "pixels"_a.none(), "step"_a.none(),
           "walltime"_a.none(), "format"_a)
      .def("_add_text", AddText, "tag"_a.none(), "text"_a, "step"_a.none(), "walltime"_a.none())
      .def("_flush", Flush)
      .def("_close", Close)
      .def("_log_dir", [](const PythonWriter& writer) {
        return nb::bytes(writer.core->log_dir().data(), writer.core->log_dir().size());
      });

  module.def("excuse_ending", [] { Process::Get().ExcuseEnding(); });
  module.def("fail", [](const nb::bytes& type, const nb::bytes& message, const nb::bytes& source) {
    Process::Get().Fail(ToString(type), ToString(message), ToString(source));
  });
  module.def("finish", [] {
    WaitInterruptibly([](Interrupted interrupted) { Process::Get().Finish(interrupted); });
  });
}

}  // namespace
}  // namespace summaryd::python

NB_MODULE(_native, module) { summaryd::python::Define(module); }  // NOLINT: nanobind's macro
