#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "summaryd/daemon/run_registry.h"
#include "summaryd/daemon/stream_sink.h"

namespace summaryd {

// The network's end of a Ship call. No method blocks, and none is called after Finish().
class ShipOutlet {
 public:
  virtual ~ShipOutlet() = default;
  // Asks for the next ShipSession::Receive() or Hangup().
  virtual void ReadNext() = 0;
  virtual void Reply(v1::ShipResponse response) = 0;
  // Ends the call, after the replies.
  virtual void Finish(absl::Status status) = 0;
};

// The daemon's side of one Ship call. It asks for a request only when it is done with the last, so
// a flooding client waits for its own data and for nobody else's.
//
// When the store fails, the call ends with FailedPrecondition. The Shipper then sends everything
// unsynced again, which is the one recovery path for every kind of fault.
class ShipSession final : public Session, public std::enable_shared_from_this<ShipSession> {
 public:
  ShipSession(RunRegistry& runs, std::shared_ptr<ShipOutlet> outlet, Caller caller = {})
      : runs_(&runs), caller_(std::move(caller)), outlet_(std::move(outlet)) {}

  // From any thread, without blocking: one of these at first, and one after each ReadNext().
  void Receive(std::string request);
  void Hangup();

 private:
  void Start(std::string request);
  void Join(v1::ShipRequest envelope, std::string request);
  void Open(const v1::ShipRequest& envelope);
  void WatchForSilence();
  void Handle(const std::string& bytes);
  // Stores a request, or keeps a piece of one until its last piece has come.
  absl::Status Take(const std::string& bytes);
  absl::Status Store(const v1::ShipRequest& request, const std::string& bytes);
  absl::Status Sync();
  void Fail(absl::Status status);
  void SyncLater();
  void Answer();
  void Finish(absl::Status status, bool silent = false);
  void SetBacklog(uint64_t records);

  void OnAlertProgress(uint64_t job_id, const std::optional<v1::Notice>& notice) override;
  void Drain() override;

  RunRegistry* runs_;
  Caller caller_;
  double clock_offset_ = 0;             // Add this to the client's times to get ours.
  std::shared_ptr<ShipOutlet> outlet_;  // Null once finished.
  std::shared_ptr<Run> run_;            // Set by the first request. The rest is on its strand.
  std::string key_;
  std::optional<StreamSink> sink_;
  std::string pieces_;
  uint64_t requests_handled_ = 0;
  uint64_t urgent_settled_ = 0;
  uint64_t told_ = 0;
  std::shared_ptr<Relay> relay_;  // Set if the call is a courier for its job's own receivers.
  uint64_t courier_ = 0;
  std::optional<Instant> silent_since_;  // Set while a request is awaited.
  size_t unsynced_bytes_ = 0;
  int64_t backlog_ = 0;
  bool sync_scheduled_ = false;
  absl::Status failure_;  // One that is held back.
  bool last_seen_ = false;
  bool has_hung_up_ = false;
  bool is_waiting_for_receiver_ = false;
};

}  // namespace summaryd
