// The part of summaryd._native that `watch` and `tap` use.
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "runtime/base/secrets.h"
#include "runtime/base/text.h"
#include "runtime/python/binding.h"
#include "runtime/watch/facts.h"
#include "runtime/watch/order.h"
#include "runtime/watch/schedule.h"
#include "runtime/watch/step_numbers.h"
#include "runtime/watch/watcher.h"

namespace summaryd::python {
namespace {

using nb::literals::operator""_a;

constexpr size_t kMaxFrames = 16;

// Takes what a device or traced code reports of several tensors: each one's largest value, then the
// negative of each one's least value, then whether each holds NaN. Returns the index and the stats
// of each tensor that is not finite. Its counts are 0 or 1, and its size is 0 if it is not known.
std::vector<std::pair<size_t, Stats>> NoteMinMax(Trace& trace, const std::vector<uint32_t>& sites,
                                                 const std::vector<uint64_t>& sizes,
                                                 const std::vector<double>& values) {
  const size_t count = sites.size();
  if (values.size() != 3 * count || sizes.size() != count)
    throw nb::value_error("there must be a size and three values for each site");
  std::vector<std::pair<size_t, Stats>> bad;
  for (size_t i = 0; i < count; ++i) {
    const double high = values[i];
    const double low = -values[count + i];
    const Counts counts = {.nan = values[(2 * count) + i] != 0 ? 1U : 0U,
                           .pos_inf = CountsOf(high).pos_inf,
                           .neg_inf = CountsOf(low).neg_inf,
                           .size = sizes[i]};
    // A mask of zeros and -Inf is recognized by its largest value.
    const double finite = std::isfinite(high) ? high : 1;
    if (counts.nonfinite() > 0) {
      bad.emplace_back(i, Stats{.counts = counts, .min = finite, .max = finite});
    } else if (std::max(high, -low) >= 0) {
      trace.NoteFinite(sites[i], std::max(high, -low));
    }
  }
  return bad;
}

// The norm of those sites' tensors together, or NaN if none was measured since the last call.
double TakeNorm(Trace& trace, const std::vector<uint32_t>& sites) {
  double sum = NAN;
  for (const uint32_t site : sites) {
    if (site < trace.squares.size() && trace.squares[site] >= 0)
      sum = (std::isnan(sum) ? 0 : sum) + std::exchange(trace.squares[site], -1);
  }
  return std::sqrt(sum);
}

std::string TextOf(nb::handle text, size_t max_bytes) {
  return RepairUtf8(ToString(nb::cast<nb::bytes>(text.attr("encode")("utf-8", "replace"))),
                    max_bytes);
}

// `from` is a summaryd._watch.checks.Check, whose fields are read by name.
void AddCheck(Watcher& watcher, Trace& trace, nb::handle from, const Stats& stats, uint64_t order,
              unsigned given) {
  const auto flag = [&](const char* name) { return nb::cast<bool>(from.attr(name)); };
  Check check;
  check.site = nb::cast<uint32_t>(from.attr("site").attr("number"));
  check.order = order;
  check.call_order = nb::cast<uint64_t>(from.attr("call_order"));
  check.counts = stats.counts;
  check.magnitude = stats.magnitude();
  check.given = given;
  check.from_start = flag("masked") ? kNegInf : 0;
  check.at_start = flag("at_start");
  check.evaluating = flag("evaluating");
  check.blamed = flag("blamed");
  check.fatal = flag("fatal");
  Watched& watched = check.watched;
  watched.phase = static_cast<Phase>(nb::cast<int>(from.attr("phase")));
  watched.dtype = TextOf(from.attr("dtype"), 100);
  for (const auto size : nb::cast<std::vector<std::optional<int64_t>>>(from.attr("shape")))
    watched.shape.push_back(size.value_or(-1));
  watched.op = TextOf(from.attr("op"), 200);
  watched.source = TextOf(from.attr("source"), 600);
  watched.code = RepairUtf8(MaskSourceLine(TextOf(from.attr("code"), SIZE_MAX)), 300);
  for (const nb::handle frame : from.attr("stack")) {
    watched.stack.push_back({.path = TextOf(frame[0], 600),
                             .line = static_cast<uint32_t>(std::max(nb::cast<int>(frame[1]), 0)),
                             .function = TextOf(frame[2], 100)});
  }
  if (watched.stack.size() > kMaxFrames)
    watched.stack.erase(watched.stack.begin(), watched.stack.end() - kMaxFrames);
  watched.is_data = flag("is_data");
  watched.sample = nb::cast<std::optional<uint64_t>>(from.attr("sample"));
  watched.uncounted = flag("uncounted");
  watched.order = nb::cast<uint64_t>(from.attr("position"));
  watched.exchanged = flag("exchanged");
  watched.batch = nb::cast<std::optional<uint32_t>>(from.attr("batch"));
  if (const auto facts = nb::cast<std::optional<Facts>>(from.attr("facts"))) {
    watched.fault = facts->fault;
    watched.facts = RepairUtf8(facts->text, 400);
  }
  watcher.AddCheck(trace, std::move(check));
}

Moment MomentOf(nb::handle check) {
  const auto flag = [&](const char* name) { return nb::cast<bool>(check.attr(name)); };
  return {.order = nb::cast<uint64_t>(check.attr("order")),
          .position = nb::cast<uint64_t>(check.attr("position")),
          .phase = static_cast<Phase>(nb::cast<int>(check.attr("phase"))),
          .at_start = flag("at_start"),
          .blamed = flag("blamed"),
          .is_last = flag("is_last"),
          .is_late = flag("is_late")};
}

// Fills `trace.checks` from `step.bad`, which maps each bad check to its stats. Returns the Python
// checks in the same order.
std::vector<nb::object> Arrange(Watcher& watcher, nb::handle step, Trace& trace) {
  trace.checks.clear();
  // A copy, since the job's other threads may add to the dict.
  const auto bad = nb::cast<nb::dict>(step.attr("bad").attr("copy")());
  absl::flat_hash_set<PyObject*> taken;
  for (const auto [check, stats] : bad) {
    for (const nb::handle given : check.attr("given")) taken.insert(given.ptr());
  }
  std::vector<nb::object> checks;
  std::vector<Moment> moments;
  for (const auto [check, stats] : bad) {
    // A value between two modules matters only if a module that took it gave a bad output.
    const auto subject = static_cast<Subject>(nb::cast<int>(check.attr("site").attr("subject")));
    const Moment moment = MomentOf(check);
    const bool is_between = subject == Subject::kInner && TextOf(check.attr("op"), 200).empty();
    if (is_between && !moment.blamed && !taken.contains(check.ptr())) continue;
    checks.push_back(nb::borrow(check));
    moments.push_back(moment);
  }
  std::vector<nb::object> arranged;
  for (const auto [index, order] :
       InExecutionOrder(moments, nb::cast<uint64_t>(step.attr("first_order")))) {
    const nb::object& check = arranged.emplace_back(checks[index]);
    auto given = nb::cast<unsigned>(check.attr("given_kinds"));
    for (const nb::handle other : check.attr("given")) {
      if (bad.contains(other)) given |= nb::cast<const Stats&>(bad[other]).counts.kinds();
    }
    AddCheck(watcher, trace, check, nb::cast<const Stats&>(bad[check]), order, given);
  }
  return arranged;
}

// What a step has done so far.
struct Verdict {
  bool damaged = false;
  bool skipped = false;
  bool has_new_cause = false;
  nb::object cause = nb::none();
};

Verdict VerdictOn(Watcher& watcher, nb::handle step, bool scaled) {
  Trace trace;
  const std::vector<nb::object> checks = Arrange(watcher, step, trace);
  const Diagnosis diagnosis = watcher.Preview(trace, scaled);
  return {.damaged = diagnosis.harm == Harm::kDamage,
          .skipped = diagnosis.skipped,
          .has_new_cause = watcher.HasNewCause(trace, diagnosis),
          .cause = diagnosis.cause ? checks[*diagnosis.cause] : nb::none()};
}

std::string NoteOf(nb::handle note) {
  return RepairUtf8(MaskOwnSecrets(TextOf(note, SIZE_MAX)), 600);
}

void LogCurves(Watcher& watcher, PythonWriter& writer) {
  for (const Curves::Point& point :
       watcher.curves().Take([&] { return writer.core->ScalarTags(); })) {
    RaiseIfError(writer.core->AddScalar(
        point.tag, point.value,
        {.step = point.step, .wall_time_unix_seconds = point.unix_seconds, .checked = false}));
  }
}

// Reports the step's findings. Returns the cause of its damage in words, or an empty string.
std::string Judge(Watcher& watcher, PythonWriter& writer, const Trace& trace, int64_t number,
                  double time, uint64_t order, std::optional<double> scale, bool updated,
                  int replay, nb::handle note, const nb::callable& save_evidence,
                  const std::vector<std::pair<double, double>>& sizes,
                  std::pair<uint64_t, uint64_t> dropped, std::vector<double> learning_rates,
                  std::optional<double> data_seconds) {
  Watcher::Step step = {.number = number,
                        .unix_seconds = time,
                        .order = order,
                        .scale = scale,
                        .updated = updated,
                        .attempt = writer.core->AttemptOfStep(number, !watcher.has_judged()),
                        .replay = static_cast<Replay>(replay),
                        .note = NoteOf(note),
                        .sizes = {},
                        .dropped = {.for_damage = dropped.first, .for_spikes = dropped.second},
                        .learning_rates = std::move(learning_rates),
                        .data_seconds = data_seconds};
  for (const auto& [loss, norm] : sizes)
    step.sizes.push_back({.loss = loss, .gradient_norm = norm});
  const Watcher::Outcome outcome = watcher.Judge(
      trace, step, [&] { return ToString(nb::cast<nb::bytes>(UnlessExiting(save_evidence))); });
  // A job with damage may be about to end.
  if (watcher.curves().is_due() || outcome.harm == Harm::kDamage) LogCurves(watcher, writer);
  RaiseIfError(writer.core->ReportStep(outcome.findings, number, time, outcome.skipped));
  RaiseIfError(writer.core->AddMagnitudes(outcome.rows, time));
  return outcome.harm == Harm::kDamage ? outcome.cause : "";
}

// For a step that has not ended, or is no training step.
Watcher::Step StepSoFar(const Watcher& watcher, PythonWriter& writer, nb::handle python_step,
                        int64_t number) {
  Watcher::Step step;
  step.number = number;
  step.unix_seconds = UnixSeconds();
  step.order = LoggingOrder::Latest();
  step.attempt = writer.core->AttemptOfStep(number, !watcher.has_judged());
  step.replay = static_cast<Replay>(nb::cast<int>(python_step.attr("replay")));
  if (const nb::object note = python_step.attr("note"); nb::len(note) > 0) step.note = NoteOf(note);
  return step;
}

// Returns the cause in words, or an empty string if there is no harm.
std::string JudgeApart(Watcher& watcher, PythonWriter& writer, nb::handle python_step,
                       int64_t number, const nb::callable& save_evidence) {
  Trace trace = nb::cast<const Trace&>(python_step.attr("trace"));
  Arrange(watcher, python_step, trace);
  const Watcher::Outcome outcome = watcher.JudgeApart(
      trace, StepSoFar(watcher, writer, python_step, number),
      [&] { return ToString(nb::cast<nb::bytes>(UnlessExiting(save_evidence))); });
  RaiseIfError(writer.core->ReportApart(outcome.findings));
  return outcome.cause;
}

// Returns whether the step had a new cause to report.
bool JudgeEarly(Watcher& watcher, PythonWriter& writer, nb::handle python_step, int64_t number,
                bool scaled, const nb::callable& save_evidence) {
  Trace trace = nb::cast<const Trace&>(python_step.attr("trace"));
  Arrange(watcher, python_step, trace);
  Watcher::Step step = StepSoFar(watcher, writer, python_step, number);
  if (scaled) step.scale = 1;
  const std::vector<TaggedFinding> findings = watcher.JudgeEarly(
      trace, step, [&] { return ToString(nb::cast<nb::bytes>(UnlessExiting(save_evidence))); });
  writer.core->ReportFindings(findings);
  return !findings.empty();
}

// An error that `ask` raises stays set, and RaiseIfError() throws it.
absl::StatusOr<bool> AskWatches(nb::handle ask, int64_t step, std::optional<double> loss) {
  const PyGILState_STATE before =
      UnlessExiting(PyGILState_Ensure);  // The call may have released it.
  PyObject* answer = UnlessExiting(PyObject_CallFunctionObjArgs, ask.ptr(), nb::int_(step).ptr(),
                                   nb::cast(loss).ptr(), nullptr);
  const bool is_ready = answer == Py_True;
  Py_XDECREF(answer);
  PyGILState_Release(before);
  if (answer == nullptr) return absl::CancelledError();
  return is_ready;
}

void FinishWatch(Watcher& watcher, PythonWriter& writer, int64_t number) {
  Watcher::Step step;
  step.number = number;
  step.unix_seconds = UnixSeconds();
  const Watcher::Outcome outcome = watcher.Finish(step);
  LogCurves(watcher, writer);
  if (!outcome.findings.empty())
    RaiseIfError(
        writer.core->ReportStep(outcome.findings, number, step.unix_seconds, /*skipped=*/false));
  RaiseIfError(writer.core->AddMagnitudes(outcome.rows, step.unix_seconds));
}

void Tap(PythonWriter& writer, nb::handle tag, const Stats& stats, int64_t step, uint64_t order,
         bool may_be_mask) {
  RaiseIfError(writer.core->Tap(ToTag(tag), stats, step, order, may_be_mask));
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

// Returns the stats, the edges of the default buckets, and the count of each bucket.
std::tuple<Stats, std::vector<double>, std::vector<uint64_t>> Count(nb::handle tag,
                                                                    nb::handle values) {
  Stats stats;
  Buckets buckets =
      RunOn(Array(tag, values), [&](const TensorView& view) { return CountDefault(view, stats); });
  return {stats, std::move(buckets.edges), std::move(buckets.counts)};
}

Stats CheckArray(nb::handle tag, nb::handle values) {
  return RunOn(Array(tag, values), CheckFinite);
}

}  // namespace

void DefineWatching(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<>())
      .def("note_finite", &Trace::NoteFinite)
      .def("note_min_max", NoteMinMax)
      .def("note_squares",
           [](Trace& trace, const std::vector<uint32_t>& sites, const std::vector<double>& sums) {
             for (size_t i = 0; i < sites.size(); ++i) trace.NoteSquares(sites[i], sums.at(i));
           })
      .def("take_norm", TakeNorm)
      .def("largest", [](const Trace& trace, const std::vector<uint32_t>& sites) {
        double largest = 0;
        for (const uint32_t site : sites)
          largest = std::max(largest, site < trace.magnitudes.size() ? trace.magnitudes[site] : 0);
        return largest;
      });
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("damaged", &Verdict::damaged)
      .def_ro("skipped", &Verdict::skipped)
      .def_ro("has_new_cause", &Verdict::has_new_cause)
      .def_ro("cause", &Verdict::cause);
  nb::class_<StepNumbers>(module, "StepNumbers")
      .def(nb::init<>())
      .def_prop_rw("next", &StepNumbers::next, &StepNumbers::Set)
      .def_prop_ro("count", &StepNumbers::count)
      .def_prop_ro("is_set", &StepNumbers::is_set)
      .def("shift", &StepNumbers::Shift)
      .def("end", &StepNumbers::End)
      .def("follow", &StepNumbers::Follow);
  nb::class_<Facts>(module, "Facts")
      .def(
          "__init__",
          [](Facts* self, std::string op, bool backward, std::string dtype, const Stats& made,
             std::vector<Stats> operands, bool took_mask, bool ends_in_count) {
            new (self) Facts(FactsOf({.name = std::move(op),
                                      .backward = backward,
                                      .dtype = std::move(dtype),
                                      .made = made.counts,
                                      .operands = std::move(operands),
                                      .took_mask = took_mask,
                                      .ends_in_count = ends_in_count}));
          },
          "op"_a, "backward"_a, "dtype"_a, "made"_a, "operands"_a, "took_mask"_a, "ends_in_count"_a)
      .def_rw("text", &Facts::text);
  nb::class_<Watcher>(module, "Watcher")
      .def(nb::init<>())
      .def("add_site",
           [](Watcher& watcher, nb::handle name, int subject) {
             return watcher.AddSite(TextOf(name, SIZE_MAX), static_cast<Subject>(subject));
           })
      .def("verdict_on", VerdictOn, "step"_a, "scaled"_a)
      .def("arrange",
           [](Watcher& watcher, nb::handle step, Trace& trace) { Arrange(watcher, step, trace); })
      .def(
          "checks_layers",
          [](const Watcher& watcher, uint64_t step, std::optional<uint64_t> every,
             std::optional<uint64_t> rare_from) {
            return ChecksLayers(step, every, rare_from, watcher.is_spiking());
          },
          "step"_a, "every"_a.none(), "rare_from"_a.none())
      .def("judge", Judge, "writer"_a, "trace"_a, "number"_a, "time"_a, "order"_a, "scale"_a.none(),
           "updated"_a, "replay"_a, "note"_a, "save_evidence"_a, "sizes"_a, "dropped"_a,
           "learning_rates"_a = std::vector<double>(), "data_seconds"_a.none() = nb::none())
      .def("judge_apart", JudgeApart, "writer"_a, "step"_a, "number"_a, "save_evidence"_a)
      .def("set_up",
           [](Watcher& watcher, std::string framework, bool by_flags, uint64_t log_every) {
             watcher.SetUser(std::move(framework), by_flags);
             watcher.curves().set_log_every(log_every);
           })
      .def("set_suffix", [](Watcher& watcher,
                            std::string suffix) { watcher.curves().set_suffix(std::move(suffix)); })
      .def("note_device_peak",
           [](Watcher& watcher, double bytes) { watcher.curves().NoteDevicePeak(bytes); })
      .def("judge_early", JudgeEarly, "writer"_a, "step"_a, "number"_a, "scaled"_a,
           "save_evidence"_a)
      .def("is_spike",
           [](const Watcher& watcher, size_t optimizer, double loss, double norm) {
             return watcher.IsSpike(optimizer, {.loss = loss, .gradient_norm = norm});
           })
      .def("report_skips",
           [](Watcher& watcher, PythonWriter& writer) {
             writer.core->ReportFindings(watcher.UnreportedSkips());
             LogCurves(watcher, writer);
           })
      .def("finish", FinishWatch);

  DefineNested(module);
  DefineRelay(module);
  module.attr("ORDERS_PER_STEP") = kOrdersPerStep;
  module.attr("FIRST_STEPS") = kFirstSteps;
  module.attr("STATE_EVERY") = kStateEvery;
  module.def("max_bad_checks", [](int phase, bool evaluating) {
    return MaxBadChecks(static_cast<Phase>(phase), evaluating);
  });
  DefineFunction(module, "check_array", CheckArray);
  DefineFunction(module, "count", Count);
  DefineFunction(module, "tap", Tap);
  DefineFunction(module, "add_unchecked_scalars", AddUncheckedScalars);
  DefineFunction(module, "add_unchecked_image", AddUncheckedImage);
  module.def("next_order", &LoggingOrder::Next, "count"_a = 1)
      .def("latest_step", [](PythonWriter& writer) { return writer.core->LatestStep(); })
      .def("take_logged_step", [](PythonWriter& writer) { return writer.core->TakeLoggedStep(); })
      .def("record_run_info", [](PythonWriter& writer) { writer.core->RecordRunInfo(); })
      .def("open_watch", [](PythonWriter& writer) { writer.core->OpenWatch(); })
      .def("close_watch", [](PythonWriter& writer) { writer.core->CloseWatch(); })
      .def("ask_watches_through",
           [](PythonWriter& writer, nb::object ask) {
             writer.ask_watches = std::move(ask);
             writer.core->AskWatchesThrough(
                 std::bind_front(AskWatches, nb::handle(writer.ask_watches)));
           })
      .def("watch_scaler", [](PythonWriter& writer, bool on) { writer.core->WatchScaler(on); })
      .def("excuse_held", [](PythonWriter& writer) { writer.core->ExcuseHeld(); })
      .def("check_stop", [](PythonWriter& writer) { RaiseIfError(writer.core->CheckStop()); });
}

}  // namespace summaryd::python
