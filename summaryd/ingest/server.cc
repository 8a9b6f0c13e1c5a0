#include "summaryd/ingest/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "absl/strings/str_cat.h"
#include "runtime/base/limits.h"
#include "runtime/shipper/grpc_bytes.h"
#include "runtime/shipper/transport.h"
#include "summaryd/base/sockets.h"
#include "summaryd/ingest/ship_session.h"
#include "summaryd/ingest/stream_limit.h"
#include "summaryd/ingest/write_session.h"
#include "summaryd/v1/ingest.grpc.pb.h"
#include "summaryd/v1/status.grpc.pb.h"

namespace summaryd {
namespace {

using grpc::ByteBuffer;
using BidiReactor = grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>;

// Carries one Ship call between gRPC and its session. Keeps itself alive until gRPC is done with
// it. It never calls either while it holds its lock.
class ShipReactor final : public BidiReactor, public ShipOutlet {
 public:
  static ShipReactor* Start(RunRegistry& runs, absl::StatusOr<StreamLimit::Permit> permit) {
    const auto reactor = std::make_shared<ShipReactor>();
    {
      const MutexLock lock(reactor->mutex_);
      reactor->self_ = reactor;
      if (permit.ok()) {
        reactor->permit_ = *std::move(permit);
        reactor->session_ = std::make_shared<ShipSession>(runs, reactor);
      }
    }
    if (permit.ok()) {
      reactor->ReadNext();
    } else {
      runs.context().board.NoteError("", MessageOf(permit.status()));
      reactor->Finish(permit.status());
    }
    return reactor.get();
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
      if (waiting_ && waiting_->notices_size() > kMaxWaitingNotices) response.clear_notices();
      if (!waiting_) waiting_.emplace();
      waiting_->MergeFrom(response);
    }
    Advance();
  }

  void Finish(absl::Status status) override {
    {
      const MutexLock lock(mutex_);
      final_status_ = ToGrpc(status);
    }
    Advance();
  }

 private:
  static constexpr int kMaxWaitingNotices = 100;

  // Starts the next write or else the finish, unless a write is under way.
  void Advance() {
    std::optional<grpc::Status> finish;
    {
      const MutexLock lock(mutex_);
      if (busy_ || (!waiting_ && !final_status_)) return;
      busy_ = true;
      if (waiting_ && !broken_) response_ = ToBuffer(waiting_->SerializeAsString());
      if (!waiting_ || broken_) finish = final_status_;
      waiting_.reset();
      if (broken_ && !finish) {
        busy_ = false;
        return;
      }
    }
    if (finish) {
      BidiReactor::Finish(*finish);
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
    std::string request;
    {
      const MutexLock lock(mutex_);
      session = session_;
      if (ok) request = ToBytes(request_);
      request_.Clear();
    }
    if (ok) {
      session->Receive(std::move(request));
    } else {
      session->Hangup();
    }
  }

  void OnDone() override {
    std::shared_ptr<ShipReactor> self;
    std::shared_ptr<ShipSession> session;
    const MutexLock lock(mutex_);
    self = std::move(self_);
    session = std::move(session_);
    permit_.reset();
  }

  ByteBuffer request_;
  ByteBuffer response_;

  Mutex mutex_;
  std::shared_ptr<ShipReactor> self_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<ShipSession> session_ ABSL_GUARDED_BY(mutex_);
  StreamLimit::Permit permit_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ShipResponse> waiting_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> final_status_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;  // Writing, or finished.
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
};

class IngestService final : public v1::Ingest::WithRawCallbackMethod_Write<
                                v1::Ingest::WithRawCallbackMethod_Ship<v1::Ingest::Service>> {
 public:
  explicit IngestService(RunRegistry& runs) : runs_(&runs) {}

  BidiReactor* Ship(grpc::CallbackServerContext* context) override {
    return ShipReactor::Start(*runs_, limit_.Admit(context->peer()));
  }

  grpc::ServerUnaryReactor* Write(grpc::CallbackServerContext* context, const ByteBuffer* request,
                                  ByteBuffer* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    // A call holds its request in memory, so it counts as a stream while it lasts.
    const absl::StatusOr<StreamLimit::Permit> permit = limit_.Admit(context->peer());
    if (!permit.ok()) {
      reactor->Finish(ToGrpc(permit.status()));
      return reactor;
    }
    std::string run;
    const auto& metadata = context->client_metadata();
    if (const auto found = metadata.find(kRunMetadataKey); found != metadata.end()) {
      run.assign(found->second.begin(), found->second.end());
    }
    HandleWrite(
        *runs_, ToBytes(*request), std::move(run),
        [reactor, response, held = *permit](const absl::StatusOr<v1::WriteResponse>& result) {
          if (result.ok()) *response = ToBuffer(result->SerializeAsString());
          reactor->Finish(ToGrpc(result.status()));
        });
    return reactor;
  }

 private:
  RunRegistry* runs_;
  StreamLimit limit_{kMaxOpenStreams, kMaxOpenStreamsPerClient};
};

class StatusService final : public v1::Status::CallbackService {
 public:
  explicit StatusService(DaemonContext& daemon) : daemon_(&daemon) {}

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* /*request*/,
                                      v1::GetStatusResponse* response) override {
    *response = daemon_->board.Snapshot();
    response->set_logdir(daemon_->options.logdir);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

 private:
  DaemonContext* daemon_;
};

void Configure(grpc::ServerBuilder& builder) {
  // With gRPC's default, a second daemon would share a busy port without a word.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(static_cast<int>(kMaxMessageBytes));
  // Left to itself, gRPC would buffer megabytes ahead for each stream that we are not reading.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(2048 * kMiB));
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(DaemonOptions options)
      : runs_(std::move(options)), ingest_(runs_), status_(runs_.context()) {}

  ~GrpcServer() override {
    // The moment lets final answers go out.
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }

  absl::Status Listen(const std::string& address) {
    // gRPC would not say why, and is content if one of a name's addresses is free.
    SUMMARYD_RETURN_IF_ERROR(CheckCanListen(address));
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder);
    int port = 0;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(&ingest_);
    builder.RegisterService(&status_);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) return absl::UnavailableError("cannot listen on " + address);
    for (const char* service : {v1::Ingest::service_full_name(), v1::Status::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    address_ = address.starts_with("unix:")
                   ? address
                   : absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  bool Drain(Duration timeout, bool await_retries) override {
    server_->GetHealthCheckService()->SetServingStatus(false);
    return runs_.Drain(timeout, await_retries);
  }

 private:
  RunRegistry runs_;
  IngestService ingest_;
  StatusService status_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& address,
                                                      DaemonOptions options) {
  auto server = std::make_unique<GrpcServer>(std::move(options));
  SUMMARYD_RETURN_IF_ERROR(server->Listen(address));
  return server;
}

}  // namespace summaryd
