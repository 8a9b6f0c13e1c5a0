#include "summaryd/shipper/shipment.h"

#include "runtime/spool/lane_writer.h"
#include "summaryd/shipper/known_daemons.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/daemon/job_config.h"
#include "summaryd/events/records.h"
#include "summaryd/notify/own_config.h"
#include "summaryd/shipper/exit_record.h"

namespace summaryd {
namespace {

using spool::Lane;
using std::chrono_literals::operator""ms;

// Small enough that a finding never waits long behind one, and a daemon can hold a thousand.
constexpr size_t kDataBatchBytes = 128 * kKiB;
// For the embedded daemon. On a slow link, so large a request would pass for silence.
constexpr size_t kUrgentBatchBytes = kMiB;
// How long a trickle of data gathers into a batch.
constexpr Duration kGatherTime = 20ms;
constexpr Duration kMinBackoff = 100ms;
constexpr Duration kMaxBackoff = 5000ms;
constexpr Duration kHeartbeatInterval = 5000ms;
// After a stream's end, a daemon that was away or stuck gets one more try of this length.
constexpr Duration kLastTry = 1000ms;
constexpr Duration kRetryGap = 2000ms;
// A daemon that leaves requests unanswered for this long counts as away.
constexpr Duration kStallTime = 10'000ms;
// A stream counts the progress of others as its own for this long. After that it is stuck.
constexpr Duration kLongestTurn = 60'000ms;
constexpr size_t kMinPieceBytes = 16 * kKiB;
constexpr size_t kMaxPieceBytes = 4 * kMiB;

bool IsDistrust(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status);
}

// Whether the daemon itself said no, as opposed to not being reached.
bool IsRefusal(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) || absl::IsResourceExhausted(status) ||
         absl::IsInvalidArgument(status) || IsDistrust(status);
}

uint64_t Of(const v1::Positions& positions, Lane lane) {
  return std::min(lane == Lane::kData ? positions.data() : positions.urgent(), spool::kMaxSequence);
}

}  // namespace

Shipment::Shipment(spool::StreamReader stream, v1::StreamHeader header, const Route& route,
                   NoticeBoard& notices)
    : stream_(std::move(stream)),
      header_(std::move(header)),
      route_(&route),
      notices_(&notices),
      daemon_(&route.daemons->Of(address(), header_.credentials())),
      writer_ended_(stream_.WriterEnded()) {}

Shipment::~Shipment() {
  if (daemon_->probing_stream == header_.stream_id()) route_->daemons->EndProbe(*daemon_);
}

bool Shipment::CanPark() const {
  return writer_ended_ && !connection_ && !trouble_.ok() && daemon_->probing_stream != 0 &&
         daemon_->probing_stream != header_.stream_id();
}

Instant Shipment::last_progress() const {
  if (!trouble_.ok()) return last_progress_;
  return std::clamp(daemon_->last_progress, last_progress_, last_progress_ + kLongestTurn);
}

void Shipment::NoteProgress() { daemon_->last_progress = last_progress_ = Now(); }

const std::string& Shipment::address() const {
  return header_.address().empty() || route_->redirect.empty() ? header_.address()
                                                               : route_->redirect;
}

bool Shipment::SharesFolderWith(const Shipment& other) const {
  const bool embedded = address().empty();
  return address() == other.address() && header_.rank() == other.header_.rank() &&
         (embedded ? header_.log_dir() == other.header_.log_dir()
                   : header_.run() == other.header_.run());
}

bool Shipment::Precedes(const Shipment& later) const {
  const auto opened = [](const v1::StreamHeader& header) {
    return std::max(header.opened_unix_seconds(), header.started_unix_seconds());
  };
  return writer_ended_ && !stored() && opened(header_) < opened(later.header_) &&
         stream_.control().alive_unix_seconds <= opened(later.header_) && SharesFolderWith(later);
}

void Shipment::RetrySoon() {
  retry_at_ = std::min(retry_at_, failed_at_ + kMinBackoff);
  // A new call gives a waiting message an early try.
  if (!waiting_message_.empty() && !stream_.job().HasWriters() &&
      Now() > connection_->began + kRetryGap) {
    connection_.reset();
    waiting_message_.clear();
  }
}

void Shipment::Hurry(bool sync) {
  hurry_ = true;
  sync_wanted_ |= sync;
}

void Shipment::CheckWriter() {
  const double now = UnixSeconds();
  writer_ended_ = writer_ended_ || stream_.WriterEnded();
  if (writer_ended_) return;
  stream_.control().alive_unix_seconds = now;
  // The helper may be killed with a job that has had its notice, so a `serve` must know of that.
  if (FollowLiveStream(header_, stream_.control()) && !address().empty()) connection_.reset();
}

void Shipment::Pump(absl::FunctionRef<bool()> hold_data) {
  if (std::exchange(published_progress_, last_progress()) != last_progress()) {
    stream_.control().progress_unix_seconds = UnixSeconds();
  }
  if (done_) return;
  if (stream_.control().sync_requested.exchange(0) != 0) Hurry(/*sync=*/true);
  if (connection_ || Now() >= retry_at_) {
    absl::Status status = connection_ ? Receive() : Connect();
    if (done_) return;
    if (status.ok()) status = Send(hold_data);
    if (!status.ok()) OnFailure(status);
  }
  if (connection_ && connection_->requests_handled < connection_->requests_sent &&
      Now() > std::max(connection_->waiting_since, last_progress()) + kStallTime) {
    SetTrouble(absl::DeadlineExceededError("no answer for 10 s"));
  }
  if (writer_ended_ && !connection_ && daemon_->probing_stream == 0 &&
      (absl::IsUnavailable(trouble_) || absl::IsUnauthenticated(trouble_))) {
    daemon_->probing_stream = header_.stream_id();
  }
  if (!trouble_.ok()) ReleaseWriter();
}

// A daemon that cannot store the run still judges its findings, so the writer waits for each try.
void Shipment::ReleaseWriter() {
  spool::StreamControl& control = stream_.control();
  if (!absl::IsFailedPrecondition(trouble_)) {
    const spool::LaneExtent findings = ExtentOf(Lane::kUrgent);
    TellOfUndeliveredFindings(findings);
    NoteTold(findings.committed);
    if (writer_ended_ && !end_seen_) end_seen_ = Now();
    last_try_failed_ |= end_seen_ && (CanPark() || Now() > *end_seen_ + kLastTry);
  }
  if (last_try_failed_ && control.last_try_failed.exchange(1) == 0) spool::Bump(control.changes);
}

void Shipment::NoteTold(uint64_t urgent_sequence) {
  spool::StreamControl& control = stream_.control();
  if (urgent_sequence <= control.told.Load()) return;
  control.told.Store(urgent_sequence);
  spool::Bump(control.changes);
}

void Shipment::LoadOwnConfig() {
  if (address().empty() || (header_.config().empty() && header_.webhook().empty())) return;
  JobConfig job = LoadJobConfig(header_, route_->trust_environment);
  v1::OwnConfig own = PublicPartOf(job.config);
  if (const absl::Status fits = ConfigFrom(own).status(); !fits.ok()) {
    job.problem = "SUMMARYD_CONFIG is NOT in force: " + MessageOf(fits);
  } else if (!job.config.rules.empty() || !job.config.receivers.empty()) {
    connection_->own_config = std::move(own);
  }
  if (!job.problem.empty())
    notices_->Post(header_.attempt_id(), "config " + header_.config(), "WARNING: " + job.problem);
  courier_.StartCall(std::move(job.config));
}

// A daemon of an earlier release passes over a job's own config and its calls of `alert`.
void Shipment::TellOfOldDaemon() {
  stream_.control().status_is_unwanted = 1;  // It tells of a finish at the close.
  const std::string too_old = "the daemon at " + address() + " is too old for ";
  if (connection_->own_config) {
    notices_->Post(header_.attempt_id(), "old daemon",
                   "WARNING: " + too_old + "a job's own SUMMARYD_CONFIG and SUMMARYD_WEBHOOK");
  }
  ForEachNewFinding(ExtentOf(Lane::kUrgent), [&](uint64_t /*sequence*/, const v1::Record& record) {
    TellOfCustomAlert(record, "No receiver hears of it, since " + too_old + "alert()");
  });
}

void Shipment::ForEachNewFinding(
    const spool::LaneExtent& extent,
    absl::FunctionRef<void(uint64_t sequence, const v1::Record& record)> visit) {
  if (!undelivered_findings_) undelivered_findings_ = stream_.Unsynced(Lane::kUrgent);
  v1::Record record;
  while (const auto entry = undelivered_findings_->Next(extent).value_or(std::nullopt)) {
    if (record.ParseFromString(std::string(entry->record))) visit(entry->sequence, record);
  }
}

void Shipment::TellOfCustomAlert(const v1::Record& record, const std::string& remark) {
  const v1::Finding::Custom& alert = record.finding().custom();
  if (alert.severity() < v1::Incident::SEVERITY_WARNING) return;
  const std::string line =
      absl::StrFormat("ALERT in run %s: %s. %s", Quoted(header_.run()), alert.text(), remark);
  notices_->Post(header_.attempt_id(), line, line);
}

void Shipment::TakeHints(const v1::RuleHints& hints) {
  spool::StreamControl& control = stream_.control();
  std::array<uint64_t, 2> streaks{};
  for (const uint32_t length : hints.streaks()) {
    if (length < 128) streaks[length / 64] |= uint64_t{1} << (length % 64);
  }
  std::ranges::copy(streaks, control.counted_streaks.begin());
  control.status_is_unwanted = hints.wants_status() ? 0 : 1;
}

absl::Status Shipment::Connect() {
  Endpoint endpoint = {.address = address(), .credentials_path = header_.credentials()};
  if (endpoint.address.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(endpoint.address, route_->embedded_address());
  } else if (!route_->credentials_path.empty() &&
             (!header_.credentials().empty() || !route_->redirect.empty())) {
    endpoint.credentials_path = route_->credentials_path;
  }
  if (!address().empty() && !route_->root.empty() && !std::exchange(daemon_->is_remembered, true))
    RememberDaemon(route_->root, endpoint);
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<ShipCall> call,
                            route_->transport->StartCall(endpoint, header_.run(), route_->wake));
  connection_ = Connection();
  connection_->call = std::move(call);
  connection_->piece_bytes = kMinPieceBytes;
  connection_->began_after_end = writer_ended_;
  LoadOwnConfig();
  for (const Lane lane : spool::kLanes) connection_->lanes[lane] = stream_.Unsynced(lane);
  return absl::OkStatus();
}

absl::Status Shipment::Receive() {
  const ShipCall::Inbox inbox = connection_->call->Poll();
  for (const std::string& bytes : inbox.responses) {
    v1::ShipResponse response;
    if (!response.ParseFromString(bytes)) return absl::InternalError("the answer is no summaryd's");
    OnResponse(response);
  }
  if (done_) {
    connection_.reset();
    waiting_message_.clear();
  }
  if (done_ || !inbox.end) return absl::OkStatus();
  return inbox.end->ok() ? absl::UnavailableError("the daemon ended the call") : *inbox.end;
}

void Shipment::NoteWaitingMessage(const std::string& message) {
  if (message.empty()) return;
  waiting_message_ = Printable(message, 800);
  stream_.control().last_error.Store(waiting_message_);
  notices_->Post(header_.attempt_id(), "waiting " + header_.run(),
                 "warning: " + waiting_message_ +
                     ". This host goes on trying for a minute. After that, `summaryd sync` or the "
                     "next job here sends it");
}

void Shipment::OnResponse(const v1::ShipResponse& response) {
  for (const v1::Notice& notice : response.notices()) {
    notices_->Post(header_.attempt_id(), notice.key(), notice.text());
  }
  Connection& connection = *connection_;
  spool::StreamControl& control = stream_.control();
  // Ahead of the acks, so that the call after a flush() knows of it.
  if (response.has_stop() && !control.stop.Load().starts_with(response.stop().incident())) {
    control.stop.Store(response.stop().incident() + " " + response.stop().text());
    control.stop_requested = 1;
  }
  if (response.has_hints()) TakeHints(response.hints());
  for (const v1::Errand& errand : response.errands()) courier_.Run(errand);
  if (!response.has_told() && response.requests_handled() > 0) TellOfOldDaemon();
  bool advanced = false;
  for (const Lane lane : spool::kLanes) {
    // Ignore any part of an ack that goes beyond what was sent.
    const bool all_sent = lane == Lane::kUrgent && connection.exit_sent;
    const uint64_t sent = all_sent ? spool::kMaxSequence : connection.lanes[lane]->last();
    const uint64_t written = std::min(Of(response.written(), lane), sent);
    if (written > control.written[lane].Load()) {
      control.written[lane].Store(written);
      advanced = true;
    }
    stream_.Release(lane, std::min(Of(response.synced(), lane), sent));
  }
  NoteTold(std::min(response.has_told() ? response.told() : response.written().urgent(),
                    connection.lanes[Lane::kUrgent]->last()));
  // A Shipper that is behind has no time to spare.
  if (!connection.behind && !writer_ended_)
    spool::PrepareSpareSegment(stream_.job(), connection.lanes[Lane::kData]->segment_bytes());
  connection.takes_pieces |= response.takes_pieces();
  connection.wants_heartbeats |= response.has_told() && !address().empty();
  if (response.messages_tried() > connection.messages_tried) {
    connection.messages_tried = response.messages_tried();
    if (connection.last_sent) NoteProgress();
  }
  if (response.requests_handled() > connection.requests_handled) {
    advanced |= connection.requests_handled < connection.piece_request;
    const bool quick = Now() < connection.waiting_since + 250ms;
    connection.piece_bytes =
        std::clamp(quick ? 2 * connection.piece_bytes : connection.piece_bytes / 2, kMinPieceBytes,
                   kMaxPieceBytes);
    connection.requests_handled = response.requests_handled();
    connection.waiting_since = Now();
  }
  done_ = response.done() && connection.last_sent;
  if (connection.last_sent) NoteWaitingMessage(response.waiting_message());
  // If the last call took every request and was then refused, only real progress counts as working.
  const bool caught_up = connection.requests_handled >= connection.requests_sent &&
                         !connection.behind && !refused_at_end_;
  if (advanced || done_) NoteProgress();
  if (advanced || caught_up || done_ || !waiting_message_.empty()) {
    accepted_ = was_working_ = true;
    backoff_ = {};
    route_->daemons->EndProbe(*daemon_);
    SetTrouble(absl::OkStatus());
  }
  spool::Bump(control.changes);
}

spool::LaneExtent Shipment::ExtentOf(Lane lane) const {
  return {.committed = stream_.control().committed[lane].Load(),
          .dropped_through = stream_.control().dropped_through[lane].Load(),
          .final = writer_ended_};
}

absl::StatusOr<bool> Shipment::Fill(Lane lane, const spool::LaneExtent& extent, size_t max_bytes,
                                    Batch& batch) {
  // Counts the spool's bytes: pixels take far longer to pass on than their PNG suggests.
  for (size_t bytes = 0; std::max(bytes, batch.bytes()) < max_bytes;) {
    SUMMARYD_ASSIGN_OR_RETURN(const std::optional<spool::Entry> entry,
                              connection_->lanes[lane]->Next(extent));
    if (!entry) return true;
    batch.Add(*entry);
    bytes += entry->record.size();
    if (entry->kind == spool::Entry::Kind::kDamaged &&
        entry->sequence > damage_counted_through_[lane]) {
      damaged_ += entry->sequence - entry->first_sequence + 1;
      damage_counted_through_[lane] = entry->sequence;
    }
  }
  return false;
}

absl::Status Shipment::FillUrgent(Batch& batch) {
  if (connection_->exit_sent) return absl::OkStatus();
  // The extent is read first, because the writer starts a hold before it appends what is held.
  const spool::LaneExtent extent = ExtentOf(Lane::kUrgent);
  if (!writer_ended_ && UnixSeconds() < stream_.control().findings_held_until_unix_seconds) {
    return absl::OkStatus();
  }
  SUMMARYD_ASSIGN_OR_RETURN(
      const bool drained,
      Fill(Lane::kUrgent, extent, address().empty() ? kUrgentBatchBytes : kDataBatchBytes, batch));
  if (drained && writer_ended_) {
    batch.Add(ExitRecordOf(header_, stream_.control()));
    connection_->exit_sent = true;
  }
  return absl::OkStatus();
}

absl::Status Shipment::FillData(Batch& batch, v1::ShipRequest& envelope) {
  Connection& connection = *connection_;
  SUMMARYD_ASSIGN_OR_RETURN(const bool drained,
                            Fill(Lane::kData, ExtentOf(Lane::kData), kDataBatchBytes, batch));
  connection.behind = !drained;
  if (!batch.empty()) connection.data_sent = Now();
  envelope.set_last(drained && connection.exit_sent);
  envelope.set_sync((drained && std::exchange(sync_wanted_, false)) || SpoolNeedsRoom());
  hurry_ = false;
  return absl::OkStatus();
}

v1::StreamHeader Shipment::HeaderToSend() const {
  v1::StreamHeader header = header_;
  header.clear_address();
  header.clear_credentials();
  if (!address().empty()) KeepPublicFields(header);
  return header;
}

void Shipment::SendPiece() {
  Connection& connection = *connection_;
  v1::ShipRequest request;
  request.set_piece(connection.unsent.substr(connection.unsent_from, connection.piece_bytes));
  connection.unsent_from += request.piece().size();
  request.set_last_piece(connection.unsent_from == connection.unsent.size());
  if (request.last_piece()) connection.unsent = std::string();
  SendRequest(request.SerializeAsString());
  connection.piece_request = connection.requests_sent;
}

void Shipment::SendRequest(std::string request) {
  Connection& connection = *connection_;
  if (connection.requests_handled >= connection.requests_sent) connection.waiting_since = Now();
  ++connection.requests_sent;
  connection.request_sent = Now();
  connection.call->Send(std::move(request));
}

bool Shipment::SendAside() {
  v1::ShipRequest request;
  request.set_is_aside(true);
  for (v1::ErrandResult& result : courier_.TakeResults())
    *request.add_results() = std::move(result);
  const bool is_heartbeat_due =
      connection_->wants_heartbeats && Now() > connection_->request_sent + kHeartbeatInterval;
  if (request.results().empty() && !is_heartbeat_due) return false;
  SendRequest(request.SerializeAsString());
  return true;
}

absl::Status Shipment::Send(absl::FunctionRef<bool()> hold_data) {
  Connection& connection = *connection_;
  if (!connection.call->CanSend()) return absl::OkStatus();
  const bool first = connection.requests_sent == 0;
  if (!first && SendAside()) return absl::OkStatus();
  v1::ShipRequest envelope;
  Batch batch;
  if (first && stream_.control().delivered != 0) {
    envelope.set_is_stored(true);
    envelope.set_last(connection.last_sent = connection.exit_sent = true);
  }
  SUMMARYD_RETURN_IF_ERROR(FillUrgent(batch));
  // A remote daemon's first answer tells whether it takes pieces, so data waits for that.
  const bool data_is_due =
      !connection.last_sent && (address().empty() || connection.requests_handled > 0) &&
      (connection.behind || hurry_ || writer_ended_ || Now() >= connection.data_sent + kGatherTime);
  if (!batch.empty()) {
    envelope.set_lane(v1::LANE_URGENT);
  } else if (!connection.unsent.empty()) {
    SendPiece();
    return absl::OkStatus();
  } else if (data_is_due && !hold_data()) {
    SUMMARYD_RETURN_IF_ERROR(FillData(batch, envelope));
  } else if (data_is_due && daemon_->last_progress > last_progress_) {
    last_progress_ = daemon_->last_progress;  // It waits for an earlier stream.
  }
  if (batch.empty() && !first && !envelope.last() && !envelope.sync()) return absl::OkStatus();
  if (first) {
    *envelope.mutable_header() = HeaderToSend();
    envelope.set_sent_unix_seconds(UnixSeconds());
    connection.urgent_in_first_request = connection.lanes[Lane::kUrgent]->last();
    envelope.set_sends_heartbeats(!address().empty());
    if (connection.own_config) *envelope.mutable_own_config() = *connection.own_config;
  }
  if (writer_ended_)
    envelope.set_writer_ended_unix_seconds(
        ExitRecordOf(header_, stream_.control()).wall_time_unix_seconds());
  const uint64_t committed = ExtentOf(Lane::kData).committed;
  envelope.set_backlog_records(committed -
                               std::min(committed, connection.lanes[Lane::kData]->last()));
  connection.last_sent |= envelope.last();
  std::string request = std::move(batch).Finish(envelope);
  if (connection.takes_pieces && envelope.lane() == v1::LANE_DATA && !address().empty() &&
      request.size() > connection.piece_bytes) {
    connection.unsent = std::move(request);
    connection.unsent_from = 0;
    SendPiece();
  } else {
    SendRequest(std::move(request));
  }
  return absl::OkStatus();
}

// A sync frees the segments that were sent, which is worth its cost only in a filling spool.
bool Shipment::SpoolNeedsRoom() {
  const uint64_t segment = connection_->lanes[Lane::kData]->segment_index();
  if (std::exchange(connection_->segment_synced, segment) == segment) return false;
  const spool::JobDir& job = stream_.job();
  return std::cmp_greater(job.page().used_bytes.load(), job.AllowanceBytes() / 8);
}

void Shipment::OnFailure(const absl::Status& status) {
  refused_at_end_ = connection_ && connection_->last_sent && IsRefusal(status);
  last_try_failed_ |= connection_ ? connection_->began_after_end : writer_ended_;
  const uint64_t urgent_sent = connection_ ? connection_->urgent_in_first_request : 0;
  connection_.reset();
  waiting_message_.clear();
  if (IsRefusal(status)) {
    // A refused token affects all of a job's runs, so it is reported once.
    notices_->Post(header_.attempt_id(),
                   absl::IsUnauthenticated(status)
                       ? MessageOf(status)
                       : absl::StrFormat("refused %d %s", status.raw_code(), header_.run()),
                   absl::StrFormat("warning: run %s is not being stored: %s. Summaries wait in the "
                                   "spool, and follow when that is possible",
                                   Quoted(header_.run()), status.message()));
  }
  // A call that worked gets one quiet retry, so that a quick restart goes unnoticed.
  if (!std::exchange(was_working_, false)) SetTrouble(status);
  if (absl::IsFailedPrecondition(status)) NoteTold(urgent_sent);
  backoff_ = std::clamp(2 * backoff_, kMinBackoff, kMaxBackoff);
  failed_at_ = Now();
  // Jitter, so that the hosts of a large job do not all return at once.
  retry_at_ = failed_at_ + backoff_ - (backoff_ * static_cast<int64_t>(RandomId() % 256) / 1024);
}

void Shipment::SetTrouble(const absl::Status& status) {
  spool::StreamControl& control = stream_.control();
  const std::string daemon =
      address().empty() ? "the embedded daemon" : "the daemon at " + address();
  const bool changed = status.code() != trouble_.code();
  trouble_ = status;
  if (status.ok()) {
    control.away_since_unix_seconds = 0;
    if (changed && notices_->Forget("away " + daemon)) {
      notices_->Forget("finding " + header_.run());
      notices_->Post(header_.attempt_id(), "back " + daemon, daemon + " is back; catching up");
    }
    return;
  }
  if (!changed) return;
  const std::string cause = Printable(MessageOf(status), 400);
  spdlog::warn("run {}: {}: {}", Quoted(header_.run()), daemon, cause);
  if (!IsRefusal(status)) {
    notices_->Forget("back " + daemon);
    notices_->Post(
        header_.attempt_id(), "away " + daemon,
        absl::StrFormat("warning: %s is away (%s). Summaries wait in the spool, and follow "
                        "when it is back",
                        daemon, cause));
  }
  control.last_error.Store(cause);
  if (control.away_since_unix_seconds == 0) control.away_since_unix_seconds = UnixSeconds();
  spool::Bump(control.changes);
}

// With no daemon to open an incident, the trainer's stderr is the only place to say it.
void Shipment::TellOfUndeliveredFindings(const spool::LaneExtent& extent) {
  const std::string remark = "No daemon has heard of it yet";
  ForEachNewFinding(extent, [&](uint64_t sequence, const v1::Record& record) {
    if (sequence <= stream_.control().written[Lane::kUrgent].Load()) return;
    TellOfCustomAlert(record, remark);
    const v1::Finding& finding = record.finding();
    const bool is_repeat = std::ranges::count(finding.streaks(), 1, &v1::Streak::length) == 0;
    if (!finding.has_counts() || finding.inf_from_start() ||
        finding.harm() == v1::Finding::HARM_NONE ||
        (is_repeat && stream_.control().written[Lane::kUrgent].Load() > 0))
      return;
    const std::string what =
        DescribeBadValue(record.tag(), FromProto(finding.counts()), record.step(), header_.run());
    notices_->Post(header_.attempt_id(), "finding " + header_.run(),
                   "ALERT: " + what + ". " + remark);
  });
}

}  // namespace summaryd
