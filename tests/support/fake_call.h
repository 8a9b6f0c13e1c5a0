#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <string>

#include "summaryd/daemon/ship_session.h"

namespace summaryd {

// A Ship call with no network, driven by one thread.
class FakeCall {
 public:
  struct State {
    v1::ShipResponse responses;  // Merged.
    std::optional<absl::Status> end;
  };

  explicit FakeCall(RunRegistry& runs) : session_(std::make_shared<ShipSession>(runs, outlet_)) {}
  FakeCall(const FakeCall&) = delete;
  FakeCall& operator=(const FakeCall&) = delete;
  ~FakeCall() { Hangup(); }

  // Returns once the daemon has asked for the next request or ended the call. Does nothing after
  // that.
  State Send(std::string request) {
    if (outlet_->TakeTurn()) session_->Receive(std::move(request));
    return outlet_->AwaitTurn();
  }

  // For a `last` request that the daemon will not finish yet.
  void SendWithoutWaiting(std::string request) {
    if (outlet_->TakeTurn()) session_->Receive(std::move(request));
  }

  void Hangup() {
    if (outlet_->TakeTurn()) session_->Hangup();
    outlet_->AwaitTurn();
  }

  State state() const { return outlet_->state(); }

 private:
  class Outlet final : public ShipOutlet {
   public:
    void ReadNext() override {
      const MutexLock lock(mutex_);
      reading_ = true;
      changed_.notify_all();
    }
    void Reply(v1::ShipResponse response) override {
      const MutexLock lock(mutex_);
      state_.responses.MergeFrom(response);
    }
    void Finish(absl::Status status) override {
      const MutexLock lock(mutex_);
      state_.end = std::move(status);
      changed_.notify_all();
    }

    bool TakeTurn() {
      const MutexLock lock(mutex_);
      return std::exchange(reading_, false) && !state_.end;
    }
    State AwaitTurn() {
      const MutexLock lock(mutex_);
      while (!reading_ && !state_.end) changed_.wait(mutex_);
      return state_;
    }
    State state() {
      const MutexLock lock(mutex_);
      return state_;
    }

   private:
    Mutex mutex_;
    std::condition_variable_any changed_;
    bool reading_ ABSL_GUARDED_BY(mutex_) = true;
    State state_ ABSL_GUARDED_BY(mutex_);
  };

  std::shared_ptr<Outlet> outlet_ = std::make_shared<Outlet>();
  std::shared_ptr<ShipSession> session_;
};

}  // namespace summaryd
