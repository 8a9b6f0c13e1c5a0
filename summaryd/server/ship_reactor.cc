#include "summaryd/server/ship_reactor.h"

#include "summaryd/daemon/ship_session.h"
#include "summaryd/shipper/grpc_bytes.h"

namespace summaryd {
namespace {

constexpr int kMaxWaitingNotices = 2000;

// Never calls gRPC, the session or the gate while it holds its lock.
class ShipReactor final : public RawBidiReactor,
                          public ShipOutlet,
                          public std::enable_shared_from_this<ShipReactor> {
 public:
  ShipReactor(ClientGate& gate, std::string client) : gate_(&gate), client_(std::move(client)) {}

  void Start(RunRegistry& runs, const Caller& caller) {
    const absl::Status known = caller.Authenticate();
    const absl::StatusOr<ClientGate::Place> place = known.ok() ? gate_->Admit(client_) : known;
    {
      const MutexLock lock(mutex_);
      self_ = shared_from_this();
      place_ = place.value_or(nullptr);
      session_ = std::make_shared<ShipSession>(runs, self_, caller);
    }
    if (place.ok()) {
      ReadNext();
    } else {
      runs.context().board.NoteRefusedCall("refused a stream: " + MessageOf(place.status()));
      Finish(place.status());
    }
  }

  void ReadNext() override {
    {
      const MutexLock lock(mutex_);
      request_.Clear();
    }
    StartRead(&request_);
  }

  // Acks are cumulative, so a client that does not read costs one response.
  void Reply(v1::ShipResponse response) override {
    {
      const MutexLock lock(mutex_);
      if (!waiting_) waiting_.emplace();
      if (waiting_->notices_size() > kMaxWaitingNotices) response.clear_notices();
      waiting_->MergeFrom(response);
    }
    EndTurn();
    Advance();
  }

  void Finish(absl::Status status) override {
    {
      const MutexLock lock(mutex_);
      final_status_ = ToGrpc(status);
    }
    EndTurn();
    Advance();
  }

 private:
  // Every request is answered with a reply or the finish, so either ends its turn.
  void EndTurn() {
    ClientGate::Turn turn;
    const MutexLock lock(mutex_);
    turn = std::move(turn_);
  }

  // Starts the next write or else the finish, unless a write is under way.
  void Advance() {
    std::optional<grpc::Status> finish;
    {
      const MutexLock lock(mutex_);
      if (broken_) waiting_.reset();
      if (busy_ || (!waiting_ && !final_status_)) return;
      busy_ = true;
      if (waiting_) {
        response_ = ToBuffer(std::exchange(waiting_, std::nullopt)->SerializeAsString());
      } else {
        finish = final_status_;
      }
    }
    if (finish) {
      RawBidiReactor::Finish(*finish);
    } else {
      StartWrite(&response_);
    }
  }

  void OnWriteDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      busy_ = false;
      broken_ = !ok;
    }
    Advance();
  }

  void OnReadDone(bool ok) override {
    std::shared_ptr<ShipSession> session;
    {
      const MutexLock lock(mutex_);
      session = session_;
    }
    if (!ok) {
      session->Hangup();
      return;
    }
    // Until its turn the request stays in gRPC's buffers, which have a quota.
    gate_->AwaitTurn(client_, [self = shared_from_this(), session](ClientGate::Turn turn) {
      std::string request;
      {
        const MutexLock lock(self->mutex_);
        if (self->final_status_) return;
        self->turn_ = std::move(turn);
        request = ToBytes(self->request_);
        self->request_.Clear();
      }
      session->Receive(std::move(request));
    });
  }

  void OnDone() override {
    std::shared_ptr<ShipReactor> self;
    std::shared_ptr<ShipSession> session;
    ClientGate::Place place;
    const MutexLock lock(mutex_);
    self = std::move(self_);
    session = std::move(session_);
    place = std::move(place_);
  }

  ClientGate* gate_;
  std::string client_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;

  Mutex mutex_;
  std::shared_ptr<ShipReactor> self_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<ShipSession> session_ ABSL_GUARDED_BY(mutex_);
  ClientGate::Place place_ ABSL_GUARDED_BY(mutex_);
  ClientGate::Turn turn_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ShipResponse> waiting_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> final_status_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;  // Writing, or finished.
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

RawBidiReactor* StartShipReactor(RunRegistry& runs, ClientGate& gate, std::string client,
                                 const Caller& caller) {
  const auto reactor = std::make_shared<ShipReactor>(gate, std::move(client));
  reactor->Start(runs, caller);
  return reactor.get();
}

}  // namespace summaryd
