#pragma once

#include <memory>
#include <optional>
#include <string>

#include "summaryd/daemon/ship_session.h"
#include "summaryd/shipper/transport.h"

namespace summaryd {

// A daemon that a Shipper reaches by function calls, so that ThreadSanitizer sees every hand-over.
// Thread-safe.
class LocalDaemon final : public Transport {
 public:
  void Start(const DaemonOptions& options) {
    const MutexLock lock(*mutex_);
    runs_ = std::make_unique<RunRegistry>(options);
  }

  void Stop() {
    std::unique_ptr<RunRegistry> runs;
    {
      const MutexLock lock(*mutex_);
      runs = std::move(runs_);
    }
    runs->Drain(std::chrono::seconds(60));
    const MutexLock lock(*mutex_);
    for (const std::shared_ptr<Wire>& wire : std::exchange(wires_, {})) wire->Cut();
  }

  absl::StatusOr<std::unique_ptr<ShipCall>> StartCall(const Endpoint& /*endpoint*/,
                                                      const std::string& /*run*/,
                                                      std::function<void()> /*wake*/) override {
    const auto wire = std::make_shared<Wire>(mutex_);
    const MutexLock lock(*mutex_);
    if (runs_) {
      wire->session = std::make_shared<ShipSession>(*runs_, wire);
      wires_.push_back(wire);
    } else {
      wire->Cut();
    }
    return std::make_unique<Call>(wire);
  }

 private:
  struct Wire final : ShipOutlet {
    explicit Wire(std::shared_ptr<Mutex> shared) : mutex(std::move(shared)) {}

    void ReadNext() override {
      const MutexLock lock(*mutex);
      reading = true;
    }
    void Reply(v1::ShipResponse response) override {
      const MutexLock lock(*mutex);
      inbox.responses.push_back(response.SerializeAsString());
    }
    void Finish(absl::Status status) override {
      const MutexLock lock(*mutex);
      inbox.end = std::move(status);
    }
    void Cut() {
      session.reset();
      if (!inbox.end) inbox.end = absl::UnavailableError("no daemon");
    }

    std::shared_ptr<Mutex> mutex;
    std::shared_ptr<ShipSession> session;
    ShipCall::Inbox inbox;
    bool reading = true;
  };

  class Call final : public ShipCall {
   public:
    explicit Call(std::shared_ptr<Wire> wire) : wire_(std::move(wire)) {}

    bool CanSend() override {
      const MutexLock lock(*wire_->mutex);
      return wire_->reading && !wire_->inbox.end;
    }
    void Send(std::string request) override {
      const MutexLock lock(*wire_->mutex);
      wire_->reading = false;
      if (wire_->session) wire_->session->Receive(std::move(request));
    }
    Inbox Poll() override {
      const MutexLock lock(*wire_->mutex);
      return {.responses = std::exchange(wire_->inbox.responses, {}), .end = wire_->inbox.end};
    }

   private:
    std::shared_ptr<Wire> wire_;
  };

  std::shared_ptr<Mutex> mutex_ = std::make_shared<Mutex>();  // Guards the wires too.
  std::unique_ptr<RunRegistry> runs_;
  std::vector<std::shared_ptr<Wire>> wires_;
};

}  // namespace summaryd
