#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/base/clock.h"
#include "runtime/spool/stream_reader.h"
#include "summaryd/shipper/batch.h"
#include "summaryd/shipper/courier.h"
#include "summaryd/shipper/daemon_states.h"
#include "summaryd/shipper/notice_board.h"
#include "summaryd/shipper/transport.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// How shipments reach their daemons.
struct Route {
  Transport* transport = nullptr;
  std::function<void()> wake;
  // The address of the daemon that embeds in this process. The first call starts it.
  std::function<absl::StatusOr<std::string>()> embedded_address;
  // If set, it replaces the address of each stream that has one.
  std::string redirect;
  // If set, it replaces the credentials of each stream that has some, or is redirected.
  std::string credentials_path;
  // If set, the root of the spool in which to remember each daemon.
  std::string root;
  bool trust_environment = false;  // As in DaemonOptions.
  std::shared_ptr<DaemonStates> daemons = std::make_shared<DaemonStates>();
};

// Delivers one stream, over as many calls as that takes. Each call starts again from what is not
// yet synced, and the daemon skips what it has: so there is no state to lose. Not thread-safe.
class Shipment {
 public:
  // `route` and `notices` outlive the shipment.
  Shipment(spool::StreamReader stream, v1::StreamHeader header, const Route& route,
           NoticeBoard& notices);
  ~Shipment();

  // Looks whether the writer has ended.
  void CheckWriter();

  // Does what can be done without waiting. While `hold_data` is true, only the urgent lane moves.
  void Pump(absl::FunctionRef<bool()> hold_data);

  // Whether this stream has ended, and can leave it to another to keep trying an absent daemon.
  bool CanPark() const;

  // Ends a backoff early.
  void RetrySoon();
  // Sends what there is without waiting for more, and with `sync` has the daemon sync it.
  void Hurry(bool sync);

  // Whether this stream's steps must reach the folder before those of `later`.
  bool Precedes(const Shipment& later) const;
  bool SharesFolderWith(const Shipment& other) const;

  spool::StreamReader& stream() { return stream_; }
  const spool::StreamReader& stream() const { return stream_; }
  const v1::StreamHeader& header() const { return header_; }
  bool writer_ended() const { return writer_ended_; }
  // A daemon has taken the stream on, so its run exists even if nothing was logged.
  bool accepted() const { return accepted_; }
  // Whether the daemon has everything and has synced it, and its alerts have been tried.
  bool stored() const {
    return done_ || !waiting_message_.empty() || stream_.control().delivered != 0;
  }
  // Whether the stream may go. It is stored, and no message has yet to leave from this host.
  bool done() const { return done_; }
  // Which message that is, for people. Empty until the daemon has said so in this call.
  const std::string& waiting_message() const { return waiting_message_; }
  // Why delivery is not working, while it is not.
  const absl::Status& trouble() const { return trouble_; }
  // Streams share the link to a daemon, so for a while another's progress counts as this one's.
  Instant last_progress() const;
  // Records that damage to the spool has cost.
  uint64_t damaged() const { return damaged_; }

 private:
  // The state of one call.
  struct Connection {
    std::unique_ptr<ShipCall> call;
    spool::PerLane<std::optional<spool::LaneReader>> lanes;
    uint64_t requests_sent = 0;
    uint64_t requests_handled = 0;
    uint64_t segment_synced = 0;
    bool behind = true;            // The last batch did not take all the data that there was.
    bool began_after_end = false;  // The stream had ended when the call began.
    bool exit_sent = false;
    bool last_sent = false;
    bool takes_pieces = false;
    bool wants_heartbeats = false;
    // A daemon that cannot store a call judges its first request, and may read no other.
    uint64_t urgent_in_first_request = 0;
    Instant began = Now();
    std::string unsent;  // A large request, of which `unsent_from` bytes have gone as pieces.
    size_t unsent_from = 0;
    size_t piece_bytes = 0;      // It grows while answers come quickly.
    uint64_t piece_request = 0;  // The number of the request that took the latest piece.
    uint64_t messages_tried = 0;
    Instant data_sent;
    Instant request_sent;
    std::optional<v1::OwnConfig> own_config;  // For the first request.
    Instant waiting_since;
  };

  const std::string& address() const;
  spool::LaneExtent ExtentOf(spool::Lane lane) const;
  absl::Status Connect();
  absl::Status Receive();
  void OnResponse(const v1::ShipResponse& response);
  void NoteWaitingMessage(const std::string& message);
  void LoadOwnConfig();
  void TakeHints(const v1::RuleHints& hints);
  void NoteTold(uint64_t urgent_sequence);
  void NoteProgress();
  // Sends the courier's results, or a heartbeat. Returns false if there is neither to send.
  bool SendAside();
  absl::Status Send(absl::FunctionRef<bool()> hold_data);
  absl::Status FillUrgent(Batch& batch);
  absl::Status FillData(Batch& batch, v1::ShipRequest& envelope);
  v1::StreamHeader HeaderToSend() const;
  void SendPiece();
  void SendRequest(std::string request);
  // Returns whether the lane is now drained.
  absl::StatusOr<bool> Fill(spool::Lane lane, const spool::LaneExtent& extent, size_t max_bytes,
                            Batch& batch);
  bool SpoolNeedsRoom();

  void OnFailure(const absl::Status& status);
  void SetTrouble(const absl::Status& status);
  // Ends the writer's waits, as far as a daemon that takes no data allows.
  void ReleaseWriter();
  void TellOfOldDaemon();
  // Visits each finding once, over all calls of this method.
  void ForEachNewFinding(
      const spool::LaneExtent& extent,
      absl::FunctionRef<void(uint64_t sequence, const v1::Record& record)> visit);
  void TellOfCustomAlert(const v1::Record& record, const std::string& remark);
  void TellOfUndeliveredFindings(const spool::LaneExtent& extent);

  spool::StreamReader stream_;
  v1::StreamHeader header_;
  const Route* route_;
  NoticeBoard* notices_;
  DaemonState* daemon_;

  std::optional<Connection> connection_;
  Courier courier_{route_->wake};
  bool writer_ended_ = false;
  std::optional<Instant> end_seen_;
  bool last_try_failed_ = false;
  std::string waiting_message_;
  bool accepted_ = false;
  bool done_ = false;
  bool hurry_ = false;
  bool sync_wanted_ = false;

  absl::Status trouble_;
  bool refused_at_end_ = false;
  bool was_working_ = false;  // The last call delivered something before it broke.
  Duration backoff_{};
  Instant failed_at_;
  Instant retry_at_;
  Instant last_progress_ = Now();
  Instant published_progress_ = last_progress_;
  std::optional<spool::LaneReader> undelivered_findings_;

  uint64_t damaged_ = 0;
  spool::PerLane<uint64_t> damage_counted_through_;
};

}  // namespace summaryd
