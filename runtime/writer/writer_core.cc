#include "runtime/writer/writer_core.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/secrets.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/image.h"
#include "runtime/spool/roster.h"
#include "runtime/writer/run_info.h"

namespace summaryd {
namespace {

using spool::Weight;

// The longest that a finding waits for the end of a watch's step.
constexpr double kLongestStepSeconds = 30;
constexpr size_t kMaxReportBytes = 600;
constexpr size_t kKeptImageBytes = 8 * kMiB;
// Past this many sub-runs, raise the limit on open files. Each sub-run holds a descriptor.
constexpr size_t kManySubRuns = 64;

std::string TooLarge(std::string_view tag) {
  return absl::StrFormat("%s is over the summary size limit of %d MiB", Quoted(tag),
                         kMaxSummaryBytes / kMiB);
}

}  // namespace

absl::Status About(std::string_view tag, const absl::Status& status) {
  return Invalid("tag %s: %s", Quoted(tag), status.message());
}

absl::StatusOr<std::unique_ptr<WriterCore>> WriterCore::Create(const WriterOptions& options) {
  SUMMARYD_ASSIGN_OR_RETURN(Destination destination, ResolveDestination(options));
  if (destination.header.address.empty()) {
    // Scripts save their own files there right away. The daemon reports a failure.
    std::error_code ignored;
    std::filesystem::create_directories(destination.header.log_dir, ignored);
  }
  std::unique_ptr<WriterCore> writer =
      Open(std::move(destination), options.purge_step, std::make_shared<Watches>());
  if (GetEnv(spool::kRosterVariable)) writer->RecordRunInfo();  // Under `summaryd run`.
  return writer;
}

WriterCore::WriterCore(Destination destination, Attempts& attempts,
                       std::shared_ptr<Watches> watches)
    : log_dir_(destination.log_dir),
      has_address_(!destination.header.address.empty()),
      rank_(destination.header.rank),
      outlet_(std::move(destination)),
      attempts_(&attempts),
      watches_(std::move(watches)),
      tags_(attempts, [this](const Point& point, const Finding& finding)
                          ABSL_NO_THREAD_SAFETY_ANALYSIS { Report(point, finding); }) {}

std::unique_ptr<WriterCore> WriterCore::Open(Destination destination,
                                             std::optional<int64_t> purge_step,
                                             std::shared_ptr<Watches> watches) {
  Process& process = Process::Get();
  const WritersLock lock;
  Attempts& attempts = process.AttemptsAt(destination.header);
  std::unique_ptr<WriterCore> writer(
      new WriterCore(std::move(destination), attempts, std::move(watches)));
  process.Add(writer.get(), writer->outlet_.destination().header);
  writer->outlet_.RequestPurge(purge_step);
  writer->Maintain(UnixSeconds());
  // Programs often install their signal handlers between opening a writer and its first call.
  writer->outlet_.MakeMaintenanceDue();
  return writer;
}

WriterCore::~WriterCore() {
  subruns_.clear();
  const WritersLock lock;
  EndStream("");
  Process::Get().Remove(this);
}

absl::StatusOr<std::unique_ptr<WriterCore>> WriterCore::OpenSubRun(std::string_view name) {
  const absl::StatusOr<RunName> path = RunName::Parse(name);
  SUMMARYD_RETURN_IF_ERROR(path.status());
  Destination destination;
  {
    const WritersLock lock;
    // A flush() or a close() reaches the sub-runs by way of this writer's own stream.
    if (!outlet_.stream()) Maintain(UnixSeconds());
    destination = outlet_.destination();
    if (subruns_.size() == kManySubRuns) RaiseFileLimit();
  }
  destination.header.subrun = path->path();
  return Open(std::move(destination), std::nullopt, watches_);
}

absl::StatusOr<WriterCore*> WriterCore::SubRun(const std::string& name) {
  {
    const WritersLock lock;
    if (const auto known = subruns_.find(name); known != subruns_.end()) {
      if (!outlet_.stream()) Maintain(UnixSeconds());
      return known->second.get();
    }
  }
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<WriterCore> opened, OpenSubRun(name));
  const WritersLock lock;
  std::unique_ptr<WriterCore>& subrun = subruns_[name];
  opened->root_ = this;
  if (!subrun) subrun = std::move(opened);  // Another thread may have come first.
  return subrun.get();
}

WriterCore::Call WriterCore::MakeCall(std::string_view tag, const When& when) {
  const double now = UnixSeconds();
  return {.point = {.tag = tag,
                    .step = when.step.value_or(0),
                    .wall_time_unix_seconds = when.wall_time_unix_seconds.value_or(now)},
          .now_unix_seconds = now,
          .has_step = when.step.has_value(),
          .checked = when.checked};
}

absl::Status WriterCore::AddScalar(std::string_view tag, double value, const When& when) {
  return LogScalar(MakeCall(tag, when), value);
}

absl::Status WriterCore::LogScalar(const Call& call, double value) {
  if (is_replaying) [[unlikely]]
    return absl::OkStatus();
  {
    const WritersLock lock;
    if (TryLogScalar(call, value)) [[likely]]
      return absl::OkStatus();
  }
  return Log(call, Reading::Of(value), EncodeScalar(call.point, value), Weight::kSmall);
}

bool WriterCore::TryLogScalar(const Call& call, double value) {
  const Point& point = call.point;
  TagChecker::Tag* const tag = tags_.Find(point.tag);
  if (tag == nullptr || !tag->is_healthy() || !call.has_step || !outlet_.stream() ||
      !std::isfinite(value + point.wall_time_unix_seconds) ||
      outlet_.IsMaintenanceDue(call.now_unix_seconds)) {
    return false;
  }
  spool::StreamWriter& spool = *outlet_.stream()->writer;
  if (spool.control().stop_requested.load(std::memory_order_relaxed) != 0 ||
      spool::CountsSteps(spool.control(), call.now_unix_seconds) ||
      !spool.lane(Weight::kSmall)
           .TryAppendInPlace(point.tag.size() + kScalarOverheadBytes,
                             [&](char* out) { return PutScalar(point, value, out); })) {
    return false;
  }
  spool.control().last_step.store(point.step, std::memory_order_relaxed);
  tag->last_step = point.step;
  if (call.checked) logged_step_ = point.step;
  TrackFinite(tag->health, point.step, value, call.now_unix_seconds);
  return true;
}

absl::Status WriterCore::AddScalars(std::span<const TaggedScalar> scalars, const When& when) {
  Call call = MakeCall("", when);
  call.has_more = true;
  {
    const WritersLock lock;
    for (const auto& [tag, value] : scalars) {
      if (tags_.Find(tag) == nullptr) SUMMARYD_RETURN_IF_ERROR(CheckTag(tag));
    }
  }
  absl::Status status;
  for (const auto& [tag, value] : scalars) {
    call.point.tag = tag;
    absl::Status result = LogScalar(call, value);
    if (absl::IsCancelled(result)) return result;
    status.Update(std::move(result));
  }
  SUMMARYD_RETURN_IF_ERROR(AskWatches());
  return AwaitAlerts(status);
}

absl::Status WriterCore::AddHistogram(std::string_view tag, const TensorView& values,
                                      const Bins& bins, const When& when) {
  const absl::StatusOr<Histogram> histogram = ComputeHistogram(values, bins);
  return histogram.ok() ? AddHistogram(tag, *histogram, when) : About(tag, histogram.status());
}

absl::Status WriterCore::AddHistogram(std::string_view tag, const Histogram& histogram,
                                      const When& when) {
  return Add(tag, Reading::Of(histogram.stats), when,
             [&](const Point& point) { return EncodeHistogram(point, histogram); });
}

absl::Status WriterCore::AddImage(std::string_view tag, const TensorView& pixels,
                                  std::string_view format, const When& when,
                                  const std::optional<Stats>& original) {
  const Call call = MakeCall(tag, when);
  const absl::StatusOr<ImageLayout> layout = ImageLayout::Of(pixels, format);
  if (!layout.ok()) return About(tag, layout.status());
  if (layout->bytes() == 0) {
    return Log(call, {}, "", Weight::kBulky, "the image " + Quoted(tag) + " has no pixels");
  }
  if (layout->bytes() > kMaxSummaryBytes) {
    return Log(call, Reading::Of(original ? *original : ComputeStats(pixels)), "", Weight::kBulky,
               TooLarge(tag));
  }
  Stats stats;
  const std::string prefix = EncodeImagePrefix(call.point, layout->Blank(), layout->bytes());
  const size_t size = prefix.size() + layout->bytes();
  // Reuse a buffer, because faulting in fresh pages costs more than the rendering. The buffer is
  // moved out, since a signal handler may log an image while this call waits.
  thread_local std::string kept;
  std::string record = size <= kKeptImageBytes ? std::move(kept) : std::string();
  record.resize(std::max(size, record.size()));
  layout->RenderInto(record.data() + prefix.copy(record.data(), size), stats);
  absl::Status status =
      Log(call, Reading::Of(original.value_or(stats)), {record.data(), size}, Weight::kBulky);
  if (size <= kKeptImageBytes) kept = std::move(record);
  return status;
}

absl::Status WriterCore::Add(std::string_view tag, const Reading& reading, const When& when,
                             absl::FunctionRef<std::string(const Point&)> encode) {
  const Call call = MakeCall(tag, when);
  const std::string record = encode(call.point);
  if (record.empty() || record.size() > kMaxSummaryBytes) {
    return Log(call, reading, "", Weight::kBulky, TooLarge(tag));
  }
  return Log(call, reading, record, reading.scalar ? Weight::kSmall : Weight::kBulky);
}

absl::Status WriterCore::AddText(std::string_view tag, std::string_view text, const When& when) {
  const Call call = MakeCall(tag, when);
  std::string repaired;
  if (!IsUtf8(text)) text = repaired = RepairUtf8(text);
  if (text.size() > kMaxSummaryBytes) return Log(call, {}, "", Weight::kBulky, TooLarge(tag));
  return Log(call, {}, EncodeText(call.point, text), Weight::kBulky);
}

absl::Status WriterCore::Alert(std::string_view text, std::string_view severity) {
  SUMMARYD_ASSIGN_OR_RETURN(const CustomAlert alert, MakeAlert(text, severity));
  if (is_replaying) return absl::OkStatus();
  absl::Status stop;
  {
    const WritersLock lock;
    const double now = UnixSeconds();
    Maintain(now);
    const OwnAlerts::Verdict verdict = own_alerts_.Admit(alert, now);
    if (verdict == OwnAlerts::Verdict::kTooMany) outlet_.WarnOnce(OwnAlerts::kTooManyWarning);
    if (verdict == OwnAlerts::Verdict::kNew) {
      Finding finding;
      finding.custom = alert;
      if (!ReportAtOnce("alert", LastStep(), finding)) Tell("ALERT: " + Printable(alert.text, 600));
    }
    stop = outlet_.TakeStop();
  }
  return AwaitAlerts(stop);
}

void WriterCore::Purge(int64_t step) {
  if (is_replaying) return;
  const WritersLock lock;
  outlet_.RequestPurge(step);
  Maintain(UnixSeconds());
}

absl::Status WriterCore::Log(const Call& call, const Reading& reading, std::string_view record,
                             Weight weight, std::string_view reason) {
  if (is_replaying) return absl::OkStatus();
  // A stop that this value brings about is raised by the next call, as it is without the wait.
  absl::Status status = Store(call, reading, record, weight, reason);
  if (call.has_more || absl::IsCancelled(status)) return status;
  SUMMARYD_RETURN_IF_ERROR(root_->AskWatches());
  if (root_ != this) SUMMARYD_RETURN_IF_ERROR(root_->AwaitAlerts());
  return AwaitAlerts(status);
}

absl::Status WriterCore::AskWatches() {
  int64_t step = 0;
  std::optional<double> loss;
  {
    const WritersLock lock;
    if (!to_ask_about_) return absl::OkStatus();
    step = to_ask_about_->step;
    loss = to_ask_about_->loss;
  }
  const absl::StatusOr<bool> is_ready = ask_(step, loss);
  const WritersLock lock;
  to_ask_about_.reset();
  if (is_ready.value_or(false)) ReleaseFindings();
  return is_ready.status();
}

absl::Status WriterCore::AwaitAlerts(absl::Status status) {
  {
    const WritersLock lock;
    if (!outlet_.has_new_cause() || watches_->is_holding()) return status;
  }
  // AwaitAlerts() takes the lock itself, and releases it to wait.
  const absl::Status waited = ABSL_TS_UNCHECKED_READ(outlet_).AwaitAlerts();
  return waited.ok() ? status : waited;
}

absl::Status WriterCore::Store(const Call& call, const Reading& reading, std::string_view record,
                               Weight weight, std::string_view reason) {
  const Point& point = call.point;
  if (!std::isfinite(point.wall_time_unix_seconds)) {
    return About(point.tag, Invalid("the wall time is %f", point.wall_time_unix_seconds));
  }
  {
    const WritersLock lock;
    SUMMARYD_ASSIGN_OR_RETURN(TagChecker::Tag* const tag, tags_.FindOrAdd(point.tag, point.step));
    MaintainIfDue(call.now_unix_seconds);
    outlet_.NoteStep(
        point.step, tag->steps,
        std::max(tag->health.last_finite.unix_seconds, tag->health.last_bad_unix_seconds));
    if (call.checked && reading.scalar && !tag->health.steps.first)
      watches_->NoteScalarTag(point.tag);
    if (call.checked) {
      if (call.has_step) logged_step_ = point.step;
      const bool has_gone_bad = reading.counts.nonfinite() > 0 && tag->health.occurrences == 0;
      if (has_gone_bad && root_->ask_ && watches_->any_open()) {
        const auto loss =
            reading.scalar && IsLossTag(point.tag) ? std::optional(reading.value) : std::nullopt;
        if (loss || !root_->to_ask_about_)
          root_->to_ask_about_ = {.tag = std::string(point.tag), .step = point.step, .loss = loss};
      }
      tags_.Check(
          *tag,
          {.tag = point.tag, .step = point.step, .wall_time_unix_seconds = call.now_unix_seconds},
          reading);
    }
    const bool storable = !tags_.IsOverLimit(*tag) && !record.empty();
    if (storable && !call.has_step && std::exchange(tag->logged_without_step, true)) {
      outlet_.WarnOnce(
          absl::StrFormat("%s is logged again with no step, so its points pile up at step 0",
                          Quoted(point.tag)),
          /*is_minor=*/true);
    }
    if (!storable || !outlet_.MustWaitForRoom(record.size(), weight)) {
      if (storable) {
        outlet_.Append(record, weight);
      } else if (tags_.IsOverLimit(*tag)) {
        outlet_.Refuse(point,
                       absl::StrFormat("the run is at its limit of %d tags", kMaxTagsPerRun));
      } else {
        outlet_.Refuse(point, reason);
      }
      return call.checked ? outlet_.TakeStop() : absl::OkStatus();
    }
  }
  SUMMARYD_RETURN_IF_ERROR(AppendAfterWait(record, weight));
  return call.checked ? CheckStop() : absl::OkStatus();
}

absl::Status WriterCore::Tap(std::string_view tag, const Stats& stats, int64_t step, uint64_t order,
                             bool may_be_mask) {
  if (is_replaying) return absl::OkStatus();
  {
    const WritersLock lock;
    SUMMARYD_ASSIGN_OR_RETURN(TagChecker::Tag* const state, tags_.FindOrAdd(tag, step));
    MaintainIfDue(UnixSeconds());
    const Point point = {.tag = tag, .step = step, .wall_time_unix_seconds = UnixSeconds()};
    Reading reading = Reading::Of(stats);
    reading.order = order;
    if (may_be_mask && stats.counts.kinds() == kNegInf) {
      tags_.CheckMask(*state, point, reading);
    } else {
      tags_.Check(*state, point, reading);
    }
  }
  return AwaitAlerts();
}

absl::Status WriterCore::AppendAfterWait(std::string_view record, Weight weight) {
  // WaitForRoom() takes the lock itself, and releases it to wait.
  absl::Status status = ABSL_TS_UNCHECKED_READ(outlet_).WaitForRoom(record.size(), weight);
  const WritersLock lock;
  Maintain(UnixSeconds());
  outlet_.AppendAfterWait(record, weight);
  return status;
}

void WriterCore::Maintain(double now_unix_seconds) {
  outlet_.Maintain(now_unix_seconds);
  if (outlet_.stream())
    tags_.ReleaseHeld(now_unix_seconds - SkipGate::kLongestHoldSeconds, /*skipped=*/false);
}

void WriterCore::MaintainIfDue(double now_unix_seconds) {
  if (outlet_.IsMaintenanceDue(now_unix_seconds)) Maintain(now_unix_seconds);
}

void WriterCore::OpenWatch() {
  const WritersLock lock;
  watches_->Open(*attempts_);
}

void WriterCore::CloseWatch() {
  const WritersLock lock;
  watches_->Close();
  ReleaseFindings();
}

uint32_t WriterCore::AttemptOfStep(int64_t step, bool is_first_step) {
  const WritersLock lock;
  return watches_->AttemptOfStep(step, is_first_step, *attempts_);
}

void WriterCore::WatchScaler(bool watching) {
  const WritersLock lock;
  tags_.WatchScaler(watching);
}

void WriterCore::ExcuseHeld() {
  const WritersLock lock;
  tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/true);
}

absl::Status WriterCore::ReportStep(std::span<const TaggedFinding> findings, int64_t step,
                                    double unix_seconds, bool skipped) {
  {
    const WritersLock lock;
    MaintainIfDue(UnixSeconds());
    outlet_.NoteStep(step, watched_steps_, UnixSeconds());
    ReportAll(findings);
    tags_.OnStepEnd(step, unix_seconds, skipped);
    watches_->NoteStepEnd(step);
    ReleaseFindings();
  }
  return AwaitAlerts();
}

void WriterCore::ReportFindings(std::span<const TaggedFinding> findings) {
  const WritersLock lock;
  std::vector<TaggedFinding> marked(findings.begin(), findings.end());
  for (TaggedFinding& tagged : marked) {
    if (to_ask_about_ && tagged.finding.watched) tagged.finding.prompted_by = to_ask_about_->tag;
  }
  ReportAll(marked);
}

absl::Status WriterCore::ReportApart(std::span<const TaggedFinding> findings) {
  if (findings.empty()) return absl::OkStatus();
  {
    const WritersLock lock;
    MaintainIfDue(UnixSeconds());
    ReportAll(findings);
    const auto is_harm = [](const TaggedFinding& one) { return one.finding.harm != Harm::kNone; };
    if (std::ranges::any_of(findings, is_harm)) ReleaseFindings();
  }
  return AwaitAlerts();
}

void WriterCore::RecordRunInfo() {
  {
    const WritersLock lock;
    if (std::exchange(has_run_info_, true)) return;
  }
  // It is no value of a step, so it leaves the stream's step and its attempts as they are.
  const std::string record = EncodeText(
      {.tag = "run_info", .step = 0, .wall_time_unix_seconds = UnixSeconds()}, RunInfo());
  const WritersLock lock;
  if (outlet_.stream()) outlet_.Append(record, Weight::kSmall);
}

std::vector<std::string> WriterCore::ScalarTags() const {
  const WritersLock lock;
  return watches_->scalar_tags();
}

absl::Status WriterCore::ReportUnchecked(std::string_view what, std::string_view why,
                                         int64_t step) {
  Finding finding;
  const UncheckedPart& part = finding.unchecked.emplace(
      UncheckedPart{.what = RepairUtf8(what, kMaxReportBytes),
                    .why = RepairUtf8(MaskOwnSecrets(why), kMaxReportBytes)});
  {
    const WritersLock lock;
    Maintain(UnixSeconds());
    if (!ReportAtOnce("watch", step, finding)) {
      outlet_.WarnOnce(absl::StrFormat("the watch failed, so %s (%s)",
                                       Printable(part.what, kMaxReportBytes),
                                       Printable(part.why, kMaxReportBytes)));
    }
  }
  return AwaitAlerts();
}

bool WriterCore::ReportAtOnce(std::string_view tag, int64_t step, Finding finding) {
  finding.harm = Harm::kNone;
  if (!outlet_.AppendFinding({.tag = tag, .step = step, .wall_time_unix_seconds = UnixSeconds()},
                             finding)) {
    return false;
  }
  if (finding.custom) ReleaseFindings();  // Or the alert would wait behind those findings.
  outlet_.stream()->link->dir()->RingUrgently();
  return true;
}

void WriterCore::ReportAll(std::span<const TaggedFinding> findings) {
  for (const TaggedFinding& tagged : findings) {
    Report({.tag = tagged.tag, .step = tagged.step, .wall_time_unix_seconds = tagged.unix_seconds},
           tagged.finding);
  }
}

absl::Status WriterCore::AddMagnitudes(std::span<const Magnitudes> rows, double unix_seconds) {
  for (const Magnitudes& row : rows) {
    const std::string record = EncodeMagnitudes(row, unix_seconds);
    {
      const WritersLock lock;
      if (!outlet_.is_open()) break;
      if (!outlet_.MustWaitForRoom(record.size(), Weight::kBulky)) {
        outlet_.Append(record, Weight::kBulky);
        continue;
      }
    }
    SUMMARYD_RETURN_IF_ERROR(AppendAfterWait(record, Weight::kBulky));
  }
  return absl::OkStatus();
}

void WriterCore::Report(const Point& point, Finding finding) {
  finding.under_watch = watches_->any_open();
  const bool is_onset = !finding.recovered && finding.occurrences <= 1 &&
                        finding.harm != Harm::kNone && finding.skips.of_updates == 0;
  if (is_onset && outlet_.is_open()) outlet_.EnsureStream();
  const bool held = watches_->Hold(finding, point.step);
  if (held) outlet_.HoldFindings(UnixSeconds() + kLongestStepSeconds);
  const bool spooled = outlet_.AppendFinding(point, finding);
  if (!is_onset || (finding.watched && !finding.watched->made)) return;
  if (!spooled) {
    // The spool had no room for the finding, so stderr is the only place to report it.
    Tell("ALERT: " +
         DescribeBadValue(point.tag, finding.counts, point.step, outlet_.destination().header.run));
  } else if (!held) {
    outlet_.stream()->link->dir()->RingUrgently();
  }
}

void WriterCore::ReleaseFindings() {
  if (!watches_->Release()) return;
  for (const auto& [name, subrun] : subruns_) subrun->outlet_.ReleaseFindings();
  outlet_.ReleaseFindings();
  if (outlet_.stream()) outlet_.stream()->link->dir()->RingUrgently();
}

absl::Status WriterCore::CheckStop() {
  const WritersLock lock;
  return outlet_.TakeStop();
}

std::optional<int64_t> WriterCore::LatestStep() const {
  const WritersLock lock;
  return outlet_.is_open() ? std::optional(LastStep()) : std::nullopt;
}

int64_t WriterCore::LastStep() const {
  return outlet_.stream() ? outlet_.stream()->writer->control().last_step.load() : 0;
}

std::optional<int64_t> WriterCore::TakeLoggedStep() {
  const WritersLock lock;
  return std::exchange(logged_step_, std::nullopt);
}

bool WriterCore::Flush(double timeout_seconds, Interrupted interrupted) {
  if (WritersLock::Reentered()) return false;
  constexpr double kForeverSeconds = 1e9;
  const std::chrono::duration<double> timeout(std::min(kForeverSeconds, timeout_seconds));
  const Instant deadline = Now() + std::chrono::duration_cast<Duration>(std::max(timeout, {}));
  std::shared_ptr<OpenStream> stream;
  uint32_t request = 0;
  {
    const WritersLock lock;
    if (outlet_.is_open()) Maintain(UnixSeconds());
    tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/false);
    ReleaseFindings();
    stream = outlet_.is_open() ? outlet_.stream() : outlet_.closed_stream();
    if (!stream) return !outlet_.is_open();
    request = stream->writer->RequestFlush();
  }
  if (AwaitFlush(*stream, request, deadline, interrupted)) return true;
  const spool::StreamControl& control = stream->writer->control();
  const WritersLock lock;
  if (timeout_seconds > 0 && Now() >= deadline && !std::exchange(told_of_timeout_, true)) {
    Tell(absl::StrFormat("flush timed out with %s still in the spool",
                         Plural(spool::Backlog(control), "record")));
  }
  return false;
}

void WriterCore::Close(Interrupted interrupted) {
  if (WritersLock::Reentered()) return;
  std::vector<std::shared_ptr<OpenStream>> streams;
  {
    const WritersLock lock;
    const auto end = [&](WriterCore& writer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) {
      if (!writer.EndStream("")) return;
      if (auto stream = writer.outlet_.closed_stream();
          stream && !std::exchange(stream->awaited, true))
        streams.push_back(std::move(stream));
    };
    for (const auto& [name, subrun] : subruns_) end(*subrun);
    end(*this);
  }
  // Wait first for the run's own stream, whose warning covers the sub-runs.
  std::ranges::reverse(streams);
  AwaitDelivery(streams, Now(), interrupted);
  const WritersLock lock;
  Process::Get().Prune();
}

bool WriterCore::EndStream(std::string_view exit) {
  if (!outlet_.is_open()) return false;
  if (outlet_.stream()) {
    outlet_.EnsureStream();
    tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/false);
  }
  // A job that fails has not recovered, whatever its last values were.
  if (outlet_.stream() && exit.empty())
    tags_.ReportRecoveries(outlet_.stream()->writer->control().last_step);
  own_alerts_ = {};  // Their incidents end with the stream.
  outlet_.Close(exit.empty() ? "" : WithAttempt(std::string(exit), tags_.attempt()));
  ShareLastSteps(*attempts_);
  return true;
}

void WriterCore::ShareLastSteps(const Attempts& attempts) const {
  if (&attempts == attempts_) tags_.ShareLastSteps();
}

bool WriterCore::CollidesWith(const StreamHeader& header) const {
  const StreamHeader& own = outlet_.destination().header;
  return outlet_.is_open() && header.explicit_run && !header.address.empty() &&
         header.address == own.address && header.run == own.run && header.rank == own.rank &&
         header.log_dir != own.log_dir;
}

void WriterCore::ForgetStream() {
  outlet_.ForgetStream();
  tags_.ForgetHeld();
  *watches_ = {};
}

}  // namespace summaryd
