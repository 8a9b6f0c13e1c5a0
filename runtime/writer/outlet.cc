#include "runtime/writer/outlet.h"

#include <unistd.h>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/writer/process.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd {
namespace {

using spool::Weight;

constexpr size_t kMaxMinorWarnings = 20;
constexpr size_t kMaxWarnings = 40;

WaitBudget& ProcessBudget() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) {
  static auto* const kBudget = new WaitBudget();  // Never destroyed, as the Process is not.
  return *kBudget;
}

}  // namespace

StopRequest ParseStop(const std::string& message) {
  const size_t space = message.find(' ');
  return {.incident = message.substr(0, space), .text = message.substr(space + 1)};
}

void Outlet::EnsureStream() {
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

void Outlet::Maintain(double now_unix_seconds) {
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
}

void Outlet::Close(std::string_view exit) {
  if (stream_) {
    closed_stream_ = stream_;
    stream_->is_cut_short |= inherited_link_ != nullptr;  // The run is the parent's to finish.
    Process::Get().CloseStream(std::move(stream_), destination_, exit);
  }
  open_ = false;
  if (dropped_ > 0) {
    Tell(absl::StrFormat("warning: run %s dropped %s in all; the last because %s",
                         Quoted(destination_.header.run),
                         Plural(std::exchange(dropped_, 0), "record"), drop_cause_));
  }
  inherited_link_.reset();
  maintained_unix_seconds_ = 0;
}

void Outlet::ForgetStream() {
  if (stream_) {
    inherited_link_ = stream_->link;
    stream_->writer->Disown();
    stream_.reset();
  }
  closed_stream_.reset();
  pending_purge_step_.reset();
  urgency_ = Urgency::kNone;
  maintained_unix_seconds_ = 0;
  dropped_ = 0;
}

void Outlet::NoteStep(int64_t step, spool::StepCounter& steps, double used_unix_seconds) {
  if (!stream_) return;
  if (first_step_unix_seconds_ == 0) first_step_unix_seconds_ = UnixSeconds();
  spool::StreamControl& control = stream_->writer->control();
  control.last_step = step;
  if (control.notice.signal != 0)
    steps.Note(step, used_unix_seconds, first_step_unix_seconds_, control);
}

bool Outlet::Append(std::string_view record, Weight weight) {
  if (!stream_) {
    Drop(no_stream_cause_);
    return false;
  }
  spool::LaneWriter& lane = stream_->writer->lane(weight);
  if (lane.Append(record, weight)) return true;
  Drop({lane.refusal().message().data(), lane.refusal().message().size()});
  return false;
}

void Outlet::Refuse(const Point& point, std::string_view reason) {
  // Append() has counted the drop.
  if (!Append(EncodeRefusal(point, reason), Weight::kSmall)) return;
  ++stream_->writer->control().dropped;
  Drop(reason);
}

bool Outlet::MustWaitForRoom(size_t record_bytes, Weight weight) const {
  if (!stream_ || !IsWorthWaitingFor(*stream_)) return false;
  spool::LaneWriter& lane = stream_->writer->lane(weight);
  // Asked first: once the lane is synced, it may exceed the spool's allowance.
  const bool has_unsynced = lane.HasUnsynced();
  return !lane.MakeRoomFor(record_bytes, weight) && has_unsynced &&
         absl::IsResourceExhausted(lane.refusal());
}

absl::Status Outlet::WaitForRoom(size_t record_bytes, Weight weight) {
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
            return stream_ != stream || !MustWaitForRoom(record_bytes, weight);
          },
          [&] { return cancelled = interrupted(); });
    });
  }
  return cancelled ? absl::CancelledError() : absl::OkStatus();
}

void Outlet::AppendAfterWait(std::string_view record, Weight weight) {
  // A signal may have ended the wait, or another thread may have taken the room. The daemon is
  // still taking data then, so the record gets room beyond the allowance.
  const bool has_room = stream_ && IsWorthWaitingFor(*stream_) &&
                        stream_->writer->lane(weight).MakeRoomFor(record.size(), Weight::kUrgent);
  if (has_room) {
    stream_->writer->lane(weight).Append(record, Weight::kUrgent);
  } else {
    Append(record, weight);
  }
}

bool Outlet::AppendFinding(const Point& point, const Finding& finding) {
  if (!Append(EncodeFinding(point, finding), Weight::kUrgent)) return false;
  urgency_ = std::max(urgency_,
                      causes_.Classify(point.tag, point.step, finding, stream_->writer->control()));
  return true;
}

absl::Status Outlet::AwaitAlerts() {
  std::shared_ptr<OpenStream> stream;
  std::optional<Instant> deadline;
  spool::PerLane<uint64_t> appended;
  {
    const WritersLock lock;
    const Urgency urgency = std::exchange(urgency_, Urgency::kNone);
    if (urgency == Urgency::kNone || !stream_) return absl::OkStatus();
    deadline = ProcessBudget().Begin(urgency, Now());
    if (!deadline) return absl::OkStatus();
    stream = stream_;
    stream->writer->RequestFlush();
    for (const spool::Lane lane : spool::kLanes)
      appended[lane] = stream->writer->control().committed[lane].Load();
  }
  bool cancelled = false;
  run_wait([&](Interrupted interrupted) {
    summaryd::AwaitAlerts(*stream, appended, *deadline, [&] { return cancelled = interrupted(); });
    const WritersLock lock;
    ProcessBudget().End(Now());
  });
  return cancelled ? absl::CancelledError() : absl::OkStatus();
}

// A hold that has run out is not renewed until a step ends.
void Outlet::HoldFindings(double until_unix_seconds) const {
  if (!stream_) return;
  std::atomic<double>& held_until = stream_->writer->control().findings_held_until_unix_seconds;
  if (held_until == 0) held_until = until_unix_seconds;
}

void Outlet::ReleaseFindings() const {
  if (stream_) stream_->writer->control().findings_held_until_unix_seconds = 0;
}

absl::Status Outlet::TakeStop() const {
  if (!stream_ || stream_->writer->control().stop_requested == 0) return absl::OkStatus();
  spool::StreamControl& control = stream_->writer->control();
  control.stop_requested = 0;
  const std::string stop = RepairUtf8(control.stop.Load());
  stream_->link->PrintNotices();
  // Stop only once, so that a handler can still log, through any of the process's writers.
  return Process::Get().IsNewStop(ParseStop(stop).incident) ? absl::AbortedError(stop)
                                                            : absl::OkStatus();
}

void Outlet::Drop(std::string_view cause) {
  ++dropped_;
  if (cause == drop_cause_) return;
  drop_cause_ = cause;
  WarnOnce("dropping summaries: " + drop_cause_);
}

void Outlet::WarnOnce(const std::string& warning, bool is_minor) {
  if (warnings_.size() < (is_minor ? kMaxMinorWarnings : kMaxWarnings) &&
      warnings_.insert(warning).second) {
    Tell("warning: " + warning);
  }
}

}  // namespace summaryd
