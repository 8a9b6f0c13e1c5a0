#include "runtime/writer/writer_core.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/image.h"

namespace summaryd {
namespace {

using spool::Weight;

constexpr double kMaintenanceSeconds = 0.05;
// The longest that a finding waits for the end of a watch's step.
constexpr double kLongestStepSeconds = 30;
constexpr size_t kMaxWarnings = 20;
constexpr size_t kMaxReportBytes = 600;
constexpr size_t kKeptImageBytes = 8 * kMiB;

std::string TooLarge(std::string_view tag) {
  return absl::StrFormat("%s is over the summary size limit of %d MiB", Quoted(tag),
                         kMaxSummaryBytes / kMiB);
}

}  // namespace

absl::Status About(std::string_view tag, const absl::Status& status) {
  return Invalid("tag %s: %s", Quoted(tag), status.message());
}

StopRequest ParseStop(const std::string& message) {
  const size_t space = message.find(' ');
  return {.incident = message.substr(0, space), .text = message.substr(space + 1)};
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
  if (tag == nullptr || !tag->is_healthy() || !call.has_step || !stream_ ||
      !std::isfinite(value + point.wall_time_unix_seconds) ||
      std::abs(call.now_unix_seconds - maintained_unix_seconds_) > kMaintenanceSeconds) {
    return false;
  }
  spool::StreamWriter& spool = *stream_->writer;
  if (spool.control().stop_requested.load(std::memory_order_relaxed) != 0 ||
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
  return status;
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

void WriterCore::Purge(int64_t step) {
  if (is_replaying) return;
  const WritersLock lock;
  pending_purge_step_ = step;
  Maintain(UnixSeconds());
}

absl::Status WriterCore::Log(const Call& call, const Reading& reading, std::string_view record,
                             Weight weight, std::string_view reason) {
  if (is_replaying) return absl::OkStatus();
  const Point& point = call.point;
  if (!std::isfinite(point.wall_time_unix_seconds)) {
    return About(point.tag, Invalid("the wall time is %f", point.wall_time_unix_seconds));
  }
  {
    const WritersLock lock;
    SUMMARYD_ASSIGN_OR_RETURN(TagChecker::Tag* const tag, tags_.FindOrAdd(point.tag, point.step));
    MaintainIfDue(call.now_unix_seconds);
    if (stream_) stream_->writer->control().last_step.store(point.step, std::memory_order_relaxed);
    if (call.checked) {
      if (call.has_step) logged_step_ = point.step;
      tags_.Check(
          *tag,
          {.tag = point.tag, .step = point.step, .wall_time_unix_seconds = call.now_unix_seconds},
          reading);
    }
    const bool storable = !tags_.IsOverLimit(*tag) && !record.empty();
    if (storable && !call.has_step && std::exchange(tag->logged_without_step, true) &&
        warnings_.size() < kMaxWarnings) {
      WarnOnce(absl::StrFormat("%s is logged again with no step, so its points pile up at step 0",
                               Quoted(point.tag)));
    }
    if (!storable || !MustWaitForRoom(record.size(), weight)) {
      if (storable) {
        Append(record, weight);
      } else if (tags_.IsOverLimit(*tag)) {
        Refuse(point, absl::StrFormat("the run is at its limit of %d tags", kMaxTagsPerRun));
      } else {
        Refuse(point, reason);
      }
      return call.checked ? TakeStop() : absl::OkStatus();
    }
  }
  SUMMARYD_RETURN_IF_ERROR(AppendAfterWait(record, weight));
  return call.checked ? CheckStop() : absl::OkStatus();
}

absl::Status WriterCore::Tap(std::string_view tag, const Stats& stats, int64_t step, uint64_t order,
                             bool may_be_mask) {
  if (is_replaying) return absl::OkStatus();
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
  return absl::OkStatus();
}

void WriterCore::OpenWatch() {
  const WritersLock lock;
  ++watches_->open;
  watches_->last_step.reset();
  watches_->start = StartingPoint(*attempts_);
}

void WriterCore::CloseWatch() {
  const WritersLock lock;
  watches_->open = std::max(watches_->open - 1, 0);  // A forked child's count starts at 0.
  ReleaseFindings();
}

uint32_t WriterCore::AttemptOfStep(int64_t step, bool is_first_step) {
  const WritersLock lock;
  if (is_first_step) watches_->start.NoteFirstStep(kWatchSteps, step, *attempts_);
  attempts_->last_steps[kWatchSteps] = step;
  return attempts_->current;
}

void WriterCore::WatchScaler(bool watching) {
  const WritersLock lock;
  tags_.WatchScaler(watching);
}

void WriterCore::ExcuseHeld() {
  const WritersLock lock;
  tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/true);
}

void WriterCore::ReportStep(std::span<const TaggedFinding> findings, int64_t step,
                            double unix_seconds, bool skipped) {
  const WritersLock lock;
  MaintainIfDue(UnixSeconds());
  if (stream_) stream_->writer->control().last_step.store(step, std::memory_order_relaxed);
  ReportAll(findings);
  tags_.OnStepEnd(step, unix_seconds, skipped);
  watches_->last_step = step;
  ReleaseFindings();
}

void WriterCore::ReportFindings(std::span<const TaggedFinding> findings) {
  const WritersLock lock;
  ReportAll(findings);
}

void WriterCore::ReportUnchecked(std::string_view what, std::string_view why, int64_t step) {
  Finding finding;
  finding.harm = Harm::kNone;
  finding.unchecked = {.what = RepairUtf8(what, kMaxReportBytes),
                       .why = RepairUtf8(why, kMaxReportBytes)};
  const Point point = {.tag = "watch", .step = step, .wall_time_unix_seconds = UnixSeconds()};
  const WritersLock lock;
  Maintain(point.wall_time_unix_seconds);
  if (Append(EncodeFinding(point, finding), Weight::kUrgent)) {
    stream_->link->dir()->RingUrgently();
  } else {
    WarnOnce(absl::StrFormat("the watch failed, so %s (%s)", Printable(what, kMaxReportBytes),
                             Printable(why, kMaxReportBytes)));
  }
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
      if (!open_) break;
      if (!MustWaitForRoom(record.size(), Weight::kBulky)) {
        Append(record, Weight::kBulky);
        continue;
      }
    }
    SUMMARYD_RETURN_IF_ERROR(AppendAfterWait(record, Weight::kBulky));
  }
  return absl::OkStatus();
}

void WriterCore::Report(const Point& point, Finding finding) {
  finding.under_watch = watches_->open > 0;
  const bool is_onset =
      !finding.recovered && finding.occurrences <= 1 && finding.harm != Harm::kNone;
  if (is_onset && open_) EnsureStream();
  const bool held = watches_->open > 0 && !finding.recovered && finding.harm != Harm::kNone &&
                    (finding.watched || point.step != watches_->last_step);
  if (held) HoldFindings(UnixSeconds() + kLongestStepSeconds);
  const bool spooled = Append(EncodeFinding(point, finding), Weight::kUrgent);
  if (!is_onset || (finding.watched && !finding.watched->made)) return;
  if (!spooled) {
    // The spool had no room for the finding, so stderr is the only place to report it.
    Tell(absl::StrFormat("ALERT in run %s: %s is not finite at step %d (%s)",
                         Quoted(destination_.header.run), Quoted(point.tag), point.step,
                         Describe(finding.counts)));
  } else if (!held) {
    stream_->link->dir()->RingUrgently();
  }
}

// A hold that has run out is not renewed until a step ends.
void WriterCore::HoldFindings(double until_unix_seconds) {
  if (!stream_) return;
  std::atomic<double>& held_until = stream_->writer->control().findings_held_until_unix_seconds;
  if (held_until == 0) held_until = until_unix_seconds;
  watches_->is_holding = true;
}

void WriterCore::ReleaseFindings() {
  if (!std::exchange(watches_->is_holding, false)) return;
  for (const auto& [name, subrun] : subruns_) {
    if (subrun->stream_) subrun->stream_->writer->control().findings_held_until_unix_seconds = 0;
  }
  if (!stream_) return;
  stream_->writer->control().findings_held_until_unix_seconds = 0;
  stream_->link->dir()->RingUrgently();
}

absl::Status WriterCore::CheckStop() {
  const WritersLock lock;
  return TakeStop();
}

absl::Status WriterCore::TakeStop() {
  if (!stream_ || stream_->writer->control().stop_requested == 0) return absl::OkStatus();
  spool::StreamControl& control = stream_->writer->control();
  control.stop_requested = 0;
  const std::string stop = RepairUtf8(control.stop.Load());
  stream_->link->PrintNotices();
  // Stop only once, so that a handler can still log, through any of the process's writers.
  return Process::Get().IsNewStop(ParseStop(stop).incident) ? absl::AbortedError(stop)
                                                            : absl::OkStatus();
}

std::optional<int64_t> WriterCore::LatestStep() const {
  const WritersLock lock;
  if (!open_) return std::nullopt;
  return stream_ ? stream_->writer->control().last_step.load() : 0;
}

std::optional<int64_t> WriterCore::TakeLoggedStep() {
  const WritersLock lock;
  return std::exchange(logged_step_, std::nullopt);
}

bool WriterCore::MustWaitForRoom(size_t record_bytes, Weight weight) {
  if (!stream_ || !IsWorthWaitingFor(*stream_)) return false;
  spool::LaneWriter& lane = stream_->writer->lane(weight);
  // Asked first: once the lane is synced, it may exceed the spool's allowance.
  const bool has_unsynced = lane.HasUnsynced();
  return !lane.MakeRoomFor(record_bytes, weight) && has_unsynced &&
         absl::IsResourceExhausted(lane.refusal());
}

absl::Status WriterCore::AppendAfterWait(std::string_view record, Weight weight) {
  std::shared_ptr<OpenStream> stream;
  {
    const WritersLock lock;
    EnsureStream();
    stream = stream_;
  }
  bool cancelled = false;
  if (stream) {
    run_wait([&](Interrupted interrupted) {
      AwaitRoom(
          *stream,
          [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
            return stream_ != stream || !MustWaitForRoom(record.size(), weight);
          },
          [&] { return cancelled = interrupted(); });
    });
  }
  const WritersLock lock;
  Maintain(UnixSeconds());
  // A signal may have ended the wait, or another thread may have taken the room. The daemon is
  // still taking data then, so the record gets room beyond the allowance.
  const bool has_room = stream_ && IsWorthWaitingFor(*stream_) &&
                        stream_->writer->lane(weight).MakeRoomFor(record.size(), Weight::kUrgent);
  if (has_room) {
    stream_->writer->lane(weight).Append(record, Weight::kUrgent);
  } else {
    Append(record, weight);
  }
  return cancelled ? absl::CancelledError() : absl::OkStatus();
}

void WriterCore::MaintainIfDue(double now_unix_seconds) {
  // The absolute value keeps this going when the clock is set back.
  if (std::abs(now_unix_seconds - maintained_unix_seconds_) > kMaintenanceSeconds) {
    Maintain(now_unix_seconds);
  }
}

bool WriterCore::Append(std::string_view record, Weight weight) {
  if (!stream_) {
    Drop(no_stream_cause_);
    return false;
  }
  spool::LaneWriter& lane = stream_->writer->lane(weight);
  if (lane.Append(record, weight)) return true;
  Drop({lane.refusal().message().data(), lane.refusal().message().size()});
  return false;
}

void WriterCore::Refuse(const Point& point, std::string_view reason) {
  // Append() has counted the drop.
  if (!Append(EncodeRefusal(point, reason), Weight::kSmall)) return;
  ++stream_->writer->control().dropped;
  Drop(reason);
}

void WriterCore::Drop(std::string_view cause) {
  ++dropped_;
  if (cause == drop_cause_) return;
  drop_cause_ = cause;
  WarnOnce("dropping summaries: " + drop_cause_);
}

void WriterCore::WarnOnce(const std::string& warning) {
  if (warnings_.size() < 2 * kMaxWarnings && warnings_.insert(warning).second) {
    Tell("warning: " + warning);
  }
}

}  // namespace summaryd
