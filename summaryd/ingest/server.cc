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
#include "summaryd/alerts/silences.h"
#include "summaryd/base/sockets.h"
#include "summaryd/ingest/ship_reactor.h"
#include "summaryd/ingest/write_session.h"
#include "summaryd/v1/ingest.grpc.pb.h"
#include "summaryd/v1/status.grpc.pb.h"

namespace summaryd {
namespace {

using grpc::ByteBuffer;

std::string MetadataOf(const grpc::CallbackServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  return found == context.client_metadata().end()
             ? ""
             : std::string(found->second.begin(), found->second.end());
}

Caller CallerOf(const DaemonContext& daemon, const grpc::CallbackServerContext& context) {
  return {daemon.options.access, context.peer(), MetadataOf(context, kTokenMetadataKey)};
}

// Finishes the call unless it is an admin's.
bool Admits(const DaemonContext& daemon, const grpc::CallbackServerContext& context,
            grpc::ServerUnaryReactor& reactor) {
  const absl::Status status = CallerOf(daemon, context).MayAdminister();
  if (!status.ok()) reactor.Finish(ToGrpc(status));
  return status.ok();
}

class IngestService final : public v1::Ingest::WithRawCallbackMethod_Write<
                                v1::Ingest::WithRawCallbackMethod_Ship<v1::Ingest::Service>> {
 public:
  explicit IngestService(RunRegistry& runs) : runs_(&runs) {}

  RawBidiReactor* Ship(grpc::CallbackServerContext* context) override {
    return StartShipReactor(*runs_, gate_, context->peer(), CallerOf(runs_->context(), *context));
  }

  grpc::ServerUnaryReactor* Write(grpc::CallbackServerContext* context, const ByteBuffer* request,
                                  ByteBuffer* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    // A call holds its request in memory, so it counts as a stream while it lasts.
    const Caller caller = CallerOf(runs_->context(), *context);
    const absl::Status known = caller.Authenticate();
    const absl::StatusOr<ClientGate::Place> place =
        known.ok() ? gate_.Admit(context->peer()) : known;
    if (!place.ok()) {
      runs_->context().board.NoteRefusedCall("refused a Write: " + MessageOf(place.status()));
      reactor->Finish(ToGrpc(place.status()));
      return reactor;
    }
    const std::string run = MetadataOf(*context, kRunMetadataKey);
    gate_.AwaitTurn(context->peer(), [=, this](const ClientGate::Turn& turn) {
      HandleWrite(
          *runs_, caller, ToBytes(*request), run,
          [reactor, response, place, turn](const absl::StatusOr<v1::WriteResponse>& result) {
            if (result.ok()) *response = ToBuffer(result->SerializeAsString());
            reactor->Finish(ToGrpc(result.status()));
          });
    });
    return reactor;
  }

 private:
  RunRegistry* runs_;
  ClientGate gate_{ClientGate::Limits()};
};

class StatusService final : public v1::Status::CallbackService {
 public:
  explicit StatusService(DaemonContext& daemon) : daemon_(&daemon) {}

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* /*request*/,
                                      v1::GetStatusResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    if (!Admits(*daemon_, *context, *reactor)) return reactor;
    *response = daemon_->board.Snapshot();
    response->set_logdir(daemon_->options.logdir);
    for (v1::ReceiverStatus& receiver : daemon_->policies.Status()) {
      *response->add_receivers() = std::move(receiver);
    }
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

 private:
  DaemonContext* daemon_;
};

class SilencesService final : public v1::Silences::CallbackService {
 public:
  explicit SilencesService(DaemonContext& daemon) : daemon_(&daemon) {}

  grpc::ServerUnaryReactor* UpdateSilences(grpc::CallbackServerContext* context,
                                           const v1::UpdateSilencesRequest* request,
                                           v1::UpdateSilencesResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    if (!Admits(*daemon_, *context, *reactor)) return reactor;
    daemon_->workers.Post([=, logdir = daemon_->options.logdir] {
      const absl::StatusOr<v1::UpdateSilencesResponse> result =
          summaryd::UpdateSilences(logdir, *request);
      if (result.ok()) *response = *result;
      reactor->Finish(ToGrpc(result.status()));
    });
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
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(2048 * kMiB));
}

std::shared_ptr<grpc::ServerCredentials> SecurityOf(const Access& access) {
  if (access.mode != Access::Mode::kTls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back(
      {.private_key = access.certificate.key, .cert_chain = access.certificate.chain});
  return grpc::SslServerCredentials(options);
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(DaemonOptions options)
      : runs_(std::move(options)),
        ingest_(runs_),
        status_(runs_.context()),
        silences_(runs_.context()) {}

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
    const Access& access = runs_.context().options.access;
    builder.AddListeningPort(address, SecurityOf(access), &port);
    if (access.mode != Access::Mode::kLocal) {
      SUMMARYD_ASSIGN_OR_RETURN(socket_, PrivateSocket::In(access.keys));
      builder.AddListeningPort(socket_->address(), grpc::InsecureServerCredentials());
    }
    builder.RegisterService(&ingest_);
    builder.RegisterService(&status_);
    if (!runs_.context().options.embedded()) builder.RegisterService(&silences_);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) return absl::UnavailableError("cannot listen on " + address);
    for (const char* service : {v1::Ingest::service_full_name(), v1::Status::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    runs_.ResumeDeliveries();
    address_ = address.starts_with("unix:")
                   ? address
                   : absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
    return socket_ ? socket_->Publish(SocketName(address_)) : absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  RunRegistry& runs() override { return runs_; }
  void ReportNotServing() override { server_->GetHealthCheckService()->SetServingStatus(false); }

 private:
  RunRegistry runs_;
  IngestService ingest_;
  StatusService status_;
  SilencesService silences_;
  std::unique_ptr<PrivateSocket> socket_;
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
