#include "runtime/writer/writer_core.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <ranges>

#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/image.h"

namespace summaryd {
namespace {

using spool::Weight;

constexpr double kMaintenanceSeconds = 0.05;
constexpr size_t kMaxWarnings = 20;
// Each holds a descriptor, and a line for each of 1,000 classes would use up the usual soft limit.
constexpr size_t kManySubRuns = 64;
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

absl::StatusOr<std::unique_ptr<WriterCore>> WriterCore::Create(const WriterOptions& options) {
  SUMMARYD_ASSIGN_OR_RETURN(Destination destination, ResolveDestination(options));
  if (destination.header.address.empty()) {
    // Scripts save their own files there right away. The daemon reports a failure.
    std::error_code ignored;
    std::filesystem::create_directories(destination.header.log_dir, ignored);
  }
  return Open(std::move(destination), options.purge_step);
}

std::unique_ptr<WriterCore> WriterCore::Open(Destination destination,
                                             std::optional<int64_t> purge_step) {
  std::unique_ptr<WriterCore> writer(new WriterCore(std::move(destination)));
  Process& process = Process::Get();
  const WritersLock lock;
  process.Add(writer.get(), writer->destination_.header);
  writer->pending_purge_step_ = purge_step;
  writer->Maintain(UnixSeconds());
  return writer;
}

absl::StatusOr<std::unique_ptr<WriterCore>> WriterCore::OpenSubRun(std::string_view name) {
  const absl::StatusOr<RunName> path = RunName::Parse(name);
  SUMMARYD_RETURN_IF_ERROR(path.status());
  Destination destination;
  {
    const WritersLock lock;
    // A flush() or a close() reaches the sub-runs by way of this writer's own stream.
    if (!stream_) Maintain(UnixSeconds());
    destination = destination_;
    if (subruns_.size() == kManySubRuns) RaiseFileLimit();
  }
  destination.header.subrun = path->path();
  return Open(std::move(destination), std::nullopt);
}

absl::StatusOr<WriterCore*> WriterCore::SubRun(const std::string& name) {
  {
    const WritersLock lock;
    if (const auto known = subruns_.find(name); known != subruns_.end()) {
      if (!stream_) Maintain(UnixSeconds());
      return known->second.get();
    }
  }
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<WriterCore> opened, OpenSubRun(name));
  const WritersLock lock;
  std::unique_ptr<WriterCore>& subrun = subruns_[name];
  if (!subrun) subrun = std::move(opened);  // Another thread may have come first.
  return subrun.get();
}

WriterCore::~WriterCore() {
  subruns_.clear();
  const WritersLock lock;
  EndStream("");
  Process::Get().Remove(this);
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
  const Call call = MakeCall(tag, when);
  const WritersLock lock;
  return LogScalar(call, value);
}

// The first part is LogLocked() for the usual case, in which nothing needs saying.
absl::Status WriterCore::LogScalar(const Call& call, double value) {
  const Point& point = call.point;
  const auto known = tags_.find(absl::string_view(point.tag.data(), point.tag.size()));
  if (known != tags_.end() && known->second.health.occurrences == 0 && !known->second.harmless &&
      call.has_step && stream_ && std::isfinite(value + point.wall_time_unix_seconds) &&
      std::abs(call.now_unix_seconds - maintained_unix_seconds_) <= kMaintenanceSeconds)
      [[likely]] {
    spool::StreamWriter& spool = *stream_->writer;
    if (spool.control().stop_requested.load(std::memory_order_relaxed) == 0 &&
        spool.lane(Weight::kSmall)
            .TryAppendInPlace(point.tag.size() + kScalarOverheadBytes,
                              [&](char* out) { return PutScalar(point, value, out); })) {
      spool.control().last_step.store(point.step, std::memory_order_relaxed);
      tracker_.NoteFinite(known->second.health, point.step, value, call.now_unix_seconds);
      return absl::OkStatus();
    }
  }
  return LogLocked(call, Reading::Of(value), EncodeScalar(point, value), Weight::kSmall);
}

absl::Status WriterCore::AddScalars(std::span<const TaggedScalar> scalars, const When& when) {
  Call call = MakeCall("", when);
  const WritersLock lock;
  for (const auto& [tag, value] : scalars) {
    if (!tags_.contains(absl::string_view(tag.data(), tag.size())))
      SUMMARYD_RETURN_IF_ERROR(CheckTag(tag));
  }
  absl::Status status;
  for (const auto& [tag, value] : scalars) {
    call.point.tag = tag;
    status.Update(LogScalar(call, value));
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
  // Fresh memory would cost a fault for each page, which is more than the rendering.
  thread_local std::string kept;
  std::string once;
  std::string& record = size <= kKeptImageBytes ? kept : once;
  record.resize(std::max(size, record.size()));
  layout->RenderInto(record.data() + prefix.copy(record.data(), size), stats);
  return Log(call, Reading::Of(original.value_or(stats)), {record.data(), size}, Weight::kBulky);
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
  const WritersLock lock;
  pending_purge_step_ = step;
  Maintain(UnixSeconds());
}

absl::Status WriterCore::Log(const Call& call, const Reading& reading, std::string_view record,
                             Weight weight, std::string_view reason) {
  const WritersLock lock;
  return LogLocked(call, reading, record, weight, reason);
}

absl::Status WriterCore::LogLocked(const Call& call, const Reading& reading,
                                   std::string_view record, Weight weight,
                                   std::string_view reason) {
  const Point& point = call.point;
  if (!std::isfinite(point.wall_time_unix_seconds)) {
    return About(point.tag, Invalid("the wall time is %f", point.wall_time_unix_seconds));
  }
  SUMMARYD_ASSIGN_OR_RETURN(TagState* const tag, StateOf(point.tag));
  MaintainIfDue(call.now_unix_seconds);
  if (stream_) stream_->writer->control().last_step.store(point.step, std::memory_order_relaxed);

  if (call.checked) Observe(*tag, point.tag, reading, point.step, call.now_unix_seconds);
  if (tag == &surplus_tags_) {
    Refuse(point, absl::StrFormat("the run is at its limit of %d tags", kMaxTagsPerRun));
  } else if (record.empty()) {
    Refuse(point, reason);
  } else {
    Append(record, weight);
    if (!call.has_step && std::exchange(tag->logged_without_step, true) &&
        warnings_.size() < kMaxWarnings) {
      WarnOnce(absl::StrFormat("%s is logged again with no step, so its points pile up at step 0",
                               Quoted(point.tag)));
    }
  }
  return call.checked ? TakeStop() : absl::OkStatus();
}

absl::StatusOr<WriterCore::TagState*> WriterCore::StateOf(std::string_view tag) {
  const auto known = tags_.find(absl::string_view(tag.data(), tag.size()));
  if (known != tags_.end()) return &known->second;
  SUMMARYD_RETURN_IF_ERROR(CheckTag(tag));
  return tags_.size() < kMaxTagsPerRun ? &tags_[std::string(tag)] : &surplus_tags_;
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
  if (!Append(EncodeRefusal(point, reason), Weight::kSmall)) return;  // That counted it.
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

void WriterCore::Maintain(double now_unix_seconds) {
  if (stream_ && stream_->writer->Removed()) {
    WarnOnce("the spool " + stream_->link->dir()->path() + " was deleted; starting a new one");
    Process::Get().CloseStream(std::move(stream_), destination_, "");
  }
  open_ = true;
  maintained_unix_seconds_ = now_unix_seconds;
  if (!stream_) {
    absl::StatusOr<std::shared_ptr<OpenStream>> stream = Process::Get().StartStream(destination_);
    if (!stream.ok()) {
      no_stream_cause_ = "no spool can be used: " + MessageOf(stream.status());
      return;
    }
    stream_ = *std::move(stream);
    // Later streams of this writer belong to the same job, wherever they are spooled.
    if (destination_.header.job_id == 0) destination_.header.job_id = stream_->link->job_id();
  }
  if (const std::optional<int64_t> step = std::exchange(pending_purge_step_, std::nullopt)) {
    Append(EncodePurge({.tag = "", .step = *step, .wall_time_unix_seconds = now_unix_seconds}),
           Weight::kSmall);
  }
  stream_->writer->control().alive_unix_seconds = now_unix_seconds;
  stream_->link->PrintNotices();
  stream_->link->SuperviseHelper();
  ReleaseHeld(now_unix_seconds - SkipGate::kLongestHoldSeconds, /*skipped=*/false);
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
    if (open_) Maintain(UnixSeconds());
    ReleaseHeld(HUGE_VAL, /*skipped=*/false);
    stream = open_ ? stream_ : closed_stream_.lock();
    if (!stream) return !open_;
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
      if (writer.stream_) streams.emplace_back(writer.stream_)->awaited = true;
      writer.EndStream("");
    };
    for (const auto& [name, subrun] : subruns_) end(*subrun);
    end(*this);
  }
  const Instant since = Now();
  // If the run's own stream is not delivered, its sub-runs have nothing to add.
  for (const std::shared_ptr<OpenStream>& stream : std::views::reverse(streams)) {
    if (!AwaitDelivery(*stream, since, interrupted)) break;
  }
  const WritersLock lock;
  Process::Get().Prune();
}

bool WriterCore::EndStream(std::string_view exit) {
  if (!std::exchange(open_, false)) return false;
  if (stream_) {
    ReleaseHeld(HUGE_VAL, /*skipped=*/false);
    // A job that fails has not recovered, whatever its last values were.
    if (exit.empty()) SettleTags();
    closed_stream_ = stream_;
    Process::Get().CloseStream(std::move(stream_), destination_, exit);
  }
  if (dropped_ > 0) {
    Tell(absl::StrFormat("warning: run %s dropped %s in all; the last because %s",
                         Quoted(destination_.header.run),
                         Plural(std::exchange(dropped_, 0), "record"), drop_cause_));
  }
  inherited_link_.reset();
  maintained_unix_seconds_ = 0;
  return true;
}

bool WriterCore::CollidesWith(const StreamHeader& header) const {
  const StreamHeader& own = destination_.header;
  return open_ && header.explicit_run && !header.address.empty() && header.address == own.address &&
         header.run == own.run && header.rank == own.rank && header.log_dir != own.log_dir;
}

void WriterCore::ForgetStream() {
  if (stream_) {
    inherited_link_ = stream_->link;
    stream_->writer->Disown();
    stream_.reset();
  }
  closed_stream_.reset();
  pending_purge_step_.reset();
  gate_ = {};
  maintained_unix_seconds_ = 0;
  dropped_ = 0;
}

}  // namespace summaryd
