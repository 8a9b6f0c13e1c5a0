#include "summaryd/daemon/ship_session.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/daemon/requests.h"
#include "summaryd/notify/own_config.h"

namespace summaryd {
namespace {

// Bounds what a restart has to read back, and the Shipper to send again.
constexpr size_t kMaxUnsyncedBytes = 8 * kMiB;
// Longer than an incident's posts take to time out.
constexpr Duration kSettleTime = std::chrono::seconds(20);
// A Shipper that sends heartbeats is dropped after this long without one, about as soon as gRPC's
// pings would drop it.
constexpr Duration kLongestSilence = std::chrono::seconds(25);
constexpr Duration kLongestFailureHold = std::chrono::seconds(5);

absl::Status StoreFailure(const absl::Status& status) {
  return absl::FailedPreconditionError(status.message());
}

// Returns how far the client's clock is behind ours. A small difference counts as 0, since it may
// be the request's travel time.
double ClockOffset(const v1::ShipRequest& request) {
  constexpr double kLeastSeconds = 30;
  const double offset = std::round(UnixSeconds() - request.sent_unix_seconds());
  return request.sent_unix_seconds() > 0 && std::isfinite(offset) &&
                 std::abs(offset) > kLeastSeconds
             ? offset
             : 0;
}

// 0 stands for no time.
double Shifted(double unix_seconds, double offset) {
  return unix_seconds == 0 ? 0 : unix_seconds + offset;
}

// Incidents span hosts, so their facts are put on one clock. Summaries keep their own times.
void ShiftFact(v1::Record& record, double offset) {
  record.set_wall_time_unix_seconds(record.wall_time_unix_seconds() + offset);
  if (!record.has_finding()) return;
  v1::Finding& finding = *record.mutable_finding();
  v1::Timing& timing = *finding.mutable_timing();
  timing.set_finite_after_unix_seconds(Shifted(timing.finite_after_unix_seconds(), offset));
  finding.set_finite_unix_seconds(Shifted(finding.finite_unix_seconds(), offset));
  for (v1::Streak& streak : *finding.mutable_streaks())
    streak.set_start_unix_seconds(Shifted(streak.start_unix_seconds(), offset));
}

}  // namespace

void ShipSession::Receive(std::string request) {
  auto self = shared_from_this();
  if (run_) {
    run_->strand().Post([self, request = std::move(request)] { self->Handle(request); });
  } else {
    runs_->context().workers.Post(
        [self, request = std::move(request)]() mutable { self->Start(std::move(request)); });
  }
}

void ShipSession::Hangup() {
  if (!run_) {
    Finish(absl::CancelledError("the call ended before its header"));
    return;
  }
  run_->strand().Post([self = shared_from_this()] {
    self->has_hung_up_ = true;
    self->silent_since_.reset();
    // After its last request a client may close its side, and still wait for the answer.
    if (!self->last_seen_ || self->relay_ || self->is_waiting_for_receiver_)
      self->Finish(absl::CancelledError("the stream broke off"), /*silent=*/true);
  });
}

void ShipSession::Start(std::string request) {
  absl::StatusOr<v1::ShipRequest> envelope = ParseShipRequest(request);
  const absl::Status allowed =
      envelope.ok() ? caller_.MayWrite(envelope->header().run()) : envelope.status();
  if (!allowed.ok()) {
    runs_->context().board.NoteRefusedCall("refused a stream: " + MessageOf(allowed));
    Finish(allowed);
    return;
  }
  runs_->PostLookUp(envelope->header().run(), [self = shared_from_this(), envelope = *envelope,
                                               request = std::move(request)]() mutable {
    self->Join(std::move(envelope), std::move(request));
  });
}

void ShipSession::Join(v1::ShipRequest envelope, std::string request) {
  absl::StatusOr<std::shared_ptr<Run>> run = runs_->Find(*envelope.mutable_header());
  if (!run.ok()) {
    runs_->context().board.NoteRefusedCall("refused a stream: " + MessageOf(run.status()));
    Finish(run.status());
    return;
  }
  run_ = *std::move(run);
  if (!runs_->context().options.embedded()) clock_offset_ = ClockOffset(envelope);
  envelope.mutable_header()->set_started_unix_seconds(
      Shifted(envelope.header().started_unix_seconds(), clock_offset_));
  run_->strand().Post(
      [self = shared_from_this(), envelope = std::move(envelope), request = std::move(request)] {
        self->Open(envelope);
        self->Handle(request);
      });
}

void ShipSession::Open(const v1::ShipRequest& envelope) {
  const v1::StreamHeader& header = envelope.header();
  const bool embedded = run_->context().options.embedded();
  key_ = Hex(RandomId());
  const absl::StatusOr<Config> own = ConfigFrom(envelope.own_config());
  if (envelope.has_own_config() && own.ok() && !embedded) {
    relay_ = run_->alerts().UseOwnConfig(header.job_id(), *own);
    if (relay_) courier_ = relay_->Join(header.stream_id(), *own);
  }
  if (envelope.writer_ended_unix_seconds() > 0) run_->alerts().RetrySoon(header.job_id());
  sink_.emplace(run_, header);
  run_->AddSession(key_, shared_from_this());
  if (!own.ok())
    sink_->Notify("own config",
                  "WARNING: SUMMARYD_CONFIG is NOT in force: " + MessageOf(own.status()));
  if (run_->label().starts_with(header.run() + "_") && !embedded) {
    sink_->Notify(
        "name " + header.run(),
        absl::StrFormat("warning: the name %s belongs to another user or log_dir, so this "
                        "run is stored as %s. Pass run= to join or to choose a name",
                        Quoted(header.run()), Quoted(run_->label())));
  }
  if (envelope.sends_heartbeats()) WatchForSilence();
}

void ShipSession::WatchForSilence() {
  const Duration left = silent_since_.value_or(Now()) + kLongestSilence - Now();
  if (left <= Duration()) {
    Finish(absl::UnavailableError("the daemon heard nothing for 25 s"), /*silent=*/true);
    return;
  }
  run_->strand().PostAfter(left, [weak = weak_from_this()] {
    if (const auto self = weak.lock(); self && self->outlet_) self->WatchForSilence();
  });
}

absl::Status ShipSession::Take(const std::string& bytes) {
  SUMMARYD_ASSIGN_OR_RETURN(v1::ShipRequest request, ParseShipRequest(bytes));
  SUMMARYD_RETURN_IF_ERROR(caller_.Authenticate());
  for (const v1::ErrandResult& result : request.results()) {
    if (relay_) relay_->Answer(courier_, result);
  }
  if (request.is_aside() || last_seen_ || !failure_.ok()) return absl::OkStatus();
  std::string whole;
  if (const std::string_view piece = PieceOf(bytes); !piece.empty()) {
    if (pieces_.size() + piece.size() > kMaxMessageBytes)
      return absl::ResourceExhaustedError("the pieces are over the request size limit of 67 MiB");
    pieces_ += piece;
    if (!request.last_piece()) return absl::OkStatus();
    whole = std::exchange(pieces_, {});
    SUMMARYD_ASSIGN_OR_RETURN(request, ParseShipRequest(whole));
  }
  if (request.is_stored()) {
    // It must not take the run's folder, which a later job may need by now.
    run_->alerts().NoteStoredExit(sink_->header());
  } else if (const absl::Status status = Store(request, whole.empty() ? bytes : whole);
             !status.ok()) {
    return StoreFailure(status);
  }
  last_seen_ = request.last();
  SetBacklog(request.backlog_records());
  if (!last_seen_) {
    SyncLater();
    return absl::OkStatus();
  }
  // The client may have left, and so would not end a call whose journal cannot be written.
  run_->strand().PostAfter(kSettleTime, [weak = weak_from_this()] {
    if (const auto self = weak.lock(); self && !self->is_waiting_for_receiver_)
      self->Finish(absl::FailedPreconditionError("its incidents are not yet journalled and tried"));
  });
  return absl::OkStatus();
}

void ShipSession::Handle(const std::string& bytes) {
  if (!outlet_) return;
  if (absl::Status status = Take(bytes); !status.ok()) Fail(std::move(status));
  if (!outlet_) return;
  if (failure_.ok()) ++requests_handled_;
  Answer();
  if (runs_->context().draining) Drain();
  if (!outlet_) return;
  silent_since_ = Now();
  outlet_->ReadNext();
}

// The failure ends the job's waits, and a helper may be killed with its job. So where a helper
// sends the job's alerts, the failure is held back until they have been tried.
void ShipSession::Fail(absl::Status status) {
  const bool helper_sends = runs_->context().options.embedded() || relay_;
  if (!helper_sends || !failure_.ok() || run_->alerts().AllTried(sink_->header().job_id())) {
    Finish(std::move(status));
    return;
  }
  failure_ = std::move(status);
  run_->strand().PostAfter(kLongestFailureHold, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->Finish(self->failure_);
  });
}

absl::Status ShipSession::Store(const v1::ShipRequest& request, const std::string& bytes) {
  const bool can_store =
      sink_->Begin(request.lane(), Shifted(request.writer_ended_unix_seconds(), clock_offset_))
          .ok();
  const double now = UnixSeconds();
  RecordCursor records(can_store || request.lane() == v1::LANE_URGENT ? std::string_view(bytes)
                                                                      : "");
  PlainScalar scalar;
  v1::Record record;
  for (std::string_view record_bytes; records.Next(record_bytes);) {
    if (ParsePlainScalar(record_bytes, scalar) && sink_->TryAdd(scalar)) continue;
    absl::Status status = ParseRecord(record_bytes, now, record);
    if (status.ok() && record.sequence() == 0)
      status = Invalid("the record has no sequence number");
    if (status.ok()) {
      if (request.lane() == v1::LANE_URGENT && clock_offset_ != 0) ShiftFact(record, clock_offset_);
      sink_->Add(record).IgnoreError();  // The sink has counted and reported a refusal.
    } else {
      sink_->Refuse(record.sequence(), status);
    }
  }
  SUMMARYD_RETURN_IF_ERROR(sink_->Commit());
  // Release the folder before the writer is told that it is done, so that a resume finds it free.
  if (request.last()) {
    sink_->EndValues();
    return sink_->LeaveFolder();
  }
  unsynced_bytes_ += bytes.size();
  return request.sync() || unsynced_bytes_ >= kMaxUnsyncedBytes ? Sync() : absl::OkStatus();
}

absl::Status ShipSession::Sync() {
  unsynced_bytes_ = 0;
  return sink_->Sync();
}

void ShipSession::SyncLater() {
  if (std::exchange(sync_scheduled_, true)) return;
  run_->strand().PostAfter(runs_->context().options.sync_interval, [self = shared_from_this()] {
    self->sync_scheduled_ = false;
    if (!self->outlet_ || self->last_seen_ || !self->failure_.ok()) return;
    if (const absl::Status status = self->Sync(); status.ok()) {
      self->Answer();
    } else {
      self->Finish(StoreFailure(status));
    }
  });
}

void ShipSession::Answer() {
  RunAlerts& alerts = run_->alerts();
  const uint64_t job_id = sink_->header().job_id();
  const bool settled = alerts.Settled(job_id);
  if (settled) urgent_settled_ = sink_->synced().urgent();
  if (!alerts.HoldsUpCall(job_id)) told_ = sink_->judged();

  v1::ShipResponse response;
  response.set_requests_handled(requests_handled_);
  response.set_takes_pieces(true);
  response.set_messages_tried(alerts.messages_tried());
  *response.mutable_written() = sink_->written();
  response.mutable_synced()->set_data(sink_->synced().data());
  response.mutable_synced()->set_urgent(urgent_settled_);
  response.set_told(told_);
  for (v1::Notice& notice : sink_->TakeNotices()) *response.add_notices() = std::move(notice);
  if (auto stop = alerts.StopFor(sink_->header())) *response.mutable_stop() = *std::move(stop);
  if (auto hints = sink_->TakeHints()) *response.mutable_hints() = *std::move(hints);
  if (relay_) {
    for (v1::Errand& errand : relay_->TakeErrands(courier_))
      *response.add_errands() = std::move(errand);
  }
  // While a message has yet to leave from the job's host, the stream stays in the spool. Whichever
  // helper finds it there later takes the message up.
  if (last_seen_ && settled && (relay_ || runs_->context().options.embedded())) {
    response.set_waiting_message(RepairUtf8(alerts.WaitingMessage(job_id)));
    is_waiting_for_receiver_ = !response.waiting_message().empty();
  }
  const bool done =
      last_seen_ && settled && !is_waiting_for_receiver_ && !(relay_ && relay_->IsBusy(courier_));
  response.set_done(done);
  outlet_->Reply(std::move(response));
  if (done) Finish(absl::OkStatus());
  if (is_waiting_for_receiver_ && has_hung_up_)
    Finish(absl::CancelledError("the stream broke off"));
}

void ShipSession::Finish(absl::Status status, bool silent) {
  const std::shared_ptr<ShipOutlet> outlet = std::exchange(outlet_, nullptr);
  if (!outlet) return;
  if (sink_) {
    // Alerts reach the trainer even when nothing can be stored.
    v1::ShipResponse response;
    for (v1::Notice& notice : sink_->TakeNotices()) *response.add_notices() = std::move(notice);
    if (!response.notices().empty()) outlet->Reply(std::move(response));
    SetBacklog(0);
    if (relay_) relay_->Leave(courier_);
    sink_->Close(silent);
    run_->RemoveSession(key_);
  }
  outlet->Finish(std::move(status));
}

void ShipSession::SetBacklog(uint64_t records) {
  const auto backlog = static_cast<int64_t>(std::min<uint64_t>(records, uint64_t{1} << 48U));
  if (backlog == backlog_) return;
  runs_->context().board.Count(run_->label(),
                               {.backlog = backlog - std::exchange(backlog_, backlog)});
}

void ShipSession::OnAlertProgress(uint64_t job_id, const std::optional<v1::Notice>& notice) {
  if (!outlet_) return;
  if (notice && job_id == sink_->header().job_id()) sink_->Notify(notice->key(), notice->text());
  Answer();
  if (!failure_.ok() && run_->alerts().AllTried(sink_->header().job_id())) Finish(failure_);
}

void ShipSession::Drain() {
  // A session that has had its last request ends when its alerts are tried, and the daemon waits
  // for that.
  if (!outlet_ || (last_seen_ && !is_waiting_for_receiver_)) return;
  if (Sync().ok()) Answer();
  Finish(absl::UnavailableError("the daemon is stopping"));
}

}  // namespace summaryd
