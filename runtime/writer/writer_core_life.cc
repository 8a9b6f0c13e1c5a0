// The part of WriterCore that opens, keeps up, flushes and ends its stream and its sub-runs.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/writer/stop_signals.h"
#include "runtime/writer/writer_core.h"

namespace summaryd {
namespace {

// Past this many sub-runs, raise the limit on open files. Each sub-run holds a descriptor.
constexpr size_t kManySubRuns = 64;

}  // namespace

absl::StatusOr<std::unique_ptr<WriterCore>> WriterCore::Create(const WriterOptions& options) {
  SUMMARYD_ASSIGN_OR_RETURN(Destination destination, ResolveDestination(options));
  if (destination.header.address.empty()) {
    // Scripts save their own files there right away. The daemon reports a failure.
    std::error_code ignored;
    std::filesystem::create_directories(destination.header.log_dir, ignored);
  }
  return Open(std::move(destination), options.purge_step, std::make_shared<Watches>());
}

WriterCore::WriterCore(Destination destination, Attempts& attempts,
                       std::shared_ptr<Watches> watches)
    : log_dir_(destination.log_dir),
      has_address_(!destination.header.address.empty()),
      rank_(destination.header.rank),
      destination_(std::move(destination)),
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
  return Open(std::move(destination), std::nullopt, watches_);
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

void WriterCore::EnsureStream() {
  int64_t last_step = 0;
  if (stream_ && !stream_->writer->Repair()) {
    WarnOnce("the spool " + stream_->link->dir()->path() + " was deleted; starting a new one");
    // A new job file gets a new helper, which takes over what is left of the job's streams.
    if (stream_->link->dir()->Removed() && access(stream_->writer->path().c_str(), F_OK) == 0) {
      stream_->link->dir()->KillShipper();
    }
    // Another helper would not share the deleted file, so it could not report the delivery.
    stream_->awaited = true;
    last_step = stream_->writer->control().last_step;
    Process::Get().CloseStream(std::move(stream_), destination_, EncodeEarlyEnd());
  }
  open_ = true;
  if (stream_) return;
  absl::StatusOr<std::shared_ptr<OpenStream>> stream = Process::Get().StartStream(destination_);
  if (!stream.ok()) {
    no_stream_cause_ = "no spool can be used: " + MessageOf(stream.status());
    return;
  }
  stream_ = *std::move(stream);
  stream_->writer->control().last_step = last_step;
  // Later streams of this writer belong to the same job, wherever they are spooled.
  if (destination_.header.job_id == 0) destination_.header.job_id = stream_->link->job_id();
}

void WriterCore::Maintain(double now_unix_seconds) {
  maintained_unix_seconds_ = now_unix_seconds;
  ObserveStopSignals();
  EnsureStream();
  if (!stream_) return;
  if (const std::optional<int64_t> step = std::exchange(pending_purge_step_, std::nullopt)) {
    Append(EncodePurge({.tag = "", .step = *step, .wall_time_unix_seconds = now_unix_seconds}),
           spool::Weight::kSmall);
  }
  stream_->writer->control().alive_unix_seconds = now_unix_seconds;
  stream_->link->PrintNotices();
  stream_->link->SuperviseHelper();
  tags_.ReleaseHeld(now_unix_seconds - SkipGate::kLongestHoldSeconds, /*skipped=*/false);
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
    tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/false);
    ReleaseFindings();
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
      if (!writer.EndStream("")) return;
      if (auto stream = writer.closed_stream_.lock();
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
  if (!open_) return false;
  if (stream_) {
    EnsureStream();
    tags_.ReleaseHeld(HUGE_VAL, /*skipped=*/false);
  }
  if (stream_) {
    // A job that fails has not recovered, whatever its last values were.
    if (exit.empty()) tags_.ReportRecoveries(stream_->writer->control().last_step);
    closed_stream_ = stream_;
    stream_->is_cut_short |= inherited_link_ != nullptr;  // The run is the parent's to finish.
    Process::Get().CloseStream(std::move(stream_), destination_,
                               exit.empty() ? "" : WithAttempt(std::string(exit), tags_.attempt()));
  }
  open_ = false;
  ShareLastSteps(*attempts_);
  if (dropped_ > 0) {
    Tell(absl::StrFormat("warning: run %s dropped %s in all; the last because %s",
                         Quoted(destination_.header.run),
                         Plural(std::exchange(dropped_, 0), "record"), drop_cause_));
  }
  inherited_link_.reset();
  maintained_unix_seconds_ = 0;
  return true;
}

void WriterCore::ShareLastSteps(const Attempts& attempts) const {
  if (&attempts == attempts_) tags_.ShareLastSteps();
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
  tags_.ForgetHeld();
  *watches_ = {};
  maintained_unix_seconds_ = 0;
  dropped_ = 0;
}

}  // namespace summaryd
