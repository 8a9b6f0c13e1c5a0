#include "summaryd/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <list>
#include <set>

#include "absl/strings/str_cat.h"
#include "runtime/base/limits.h"
#include "summaryd/access/local_listener.h"
#include "summaryd/access/reader_address.h"
#include "summaryd/alerts/silences.h"
#include "summaryd/base/sockets.h"
#include "summaryd/daemon/write_session.h"
#include "summaryd/server/read_service.h"
#include "summaryd/server/ship_reactor.h"
#include "summaryd/shipper/grpc_bytes.h"
#include "summaryd/shipper/transport.h"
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

// Finishes the call unless it is an admin's.
bool Admits(const Caller& caller, grpc::ServerUnaryReactor& reactor) {
  const absl::Status status = caller.MayAdminister();
  if (!status.ok()) reactor.Finish(ToGrpc(status));
  return status.ok();
}

class IngestService final : public v1::Ingest::WithRawCallbackMethod_Write<
                                v1::Ingest::WithRawCallbackMethod_Ship<v1::Ingest::Service>> {
 public:
  IngestService(RunRegistry& runs, ClientGate& gate, Identify identify)
      : runs_(&runs), gate_(&gate), identify_(std::move(identify)) {}

  RawBidiReactor* Ship(grpc::CallbackServerContext* context) override {
    return StartShipReactor(*runs_, *gate_, context->peer(), identify_(*context));
  }

  grpc::ServerUnaryReactor* Write(grpc::CallbackServerContext* context, const ByteBuffer* request,
                                  ByteBuffer* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    // A call holds its request in memory, so it counts as a stream while it lasts.
    const Caller caller = identify_(*context);
    const absl::Status known = caller.Authenticate();
    const absl::StatusOr<ClientGate::Place> place =
        known.ok() ? gate_->Admit(context->peer()) : known;
    if (!place.ok()) {
      runs_->context().board.NoteRefusedCall("refused a Write: " + MessageOf(place.status()));
      reactor->Finish(ToGrpc(place.status()));
      return reactor;
    }
    const std::string run = MetadataOf(*context, kRunMetadataKey);
    gate_->AwaitTurn(context->peer(), [=, this](const ClientGate::Turn& turn) {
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
  ClientGate* gate_;
  Identify identify_;
};

class StatusService final : public v1::Status::CallbackService {
 public:
  StatusService(DaemonContext& daemon, Identify identify)
      : daemon_(&daemon), identify_(std::move(identify)) {}

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* /*request*/,
                                      v1::GetStatusResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    if (!Admits(identify_(*context), *reactor)) return reactor;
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
  Identify identify_;
};

class SilencesService final : public v1::Silences::CallbackService {
 public:
  SilencesService(DaemonContext& daemon, Identify identify)
      : daemon_(&daemon), identify_(std::move(identify)) {}

  grpc::ServerUnaryReactor* UpdateSilences(grpc::CallbackServerContext* context,
                                           const v1::UpdateSilencesRequest* request,
                                           v1::UpdateSilencesResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    const Caller caller = identify_(*context);
    if (!Admits(caller, *reactor)) return reactor;
    daemon_->workers.Post([=, logdir = daemon_->options.logdir] {
      const absl::StatusOr<v1::UpdateSilencesResponse> result =
          summaryd::UpdateSilences(logdir, *request, caller.Name());
      if (result.ok()) *response = *result;
      for (const v1::Silence& silence : response->silences()) {
        if (silence.id() == response->added()) spdlog::info("{}", Describe(silence));
      }
      if (result.ok() && !request->remove().empty())
        spdlog::info("silence {} was removed by {}", Printable(request->remove()),
                     Printable(caller.Name()));
      reactor->Finish(ToGrpc(result.status()));
    });
    return reactor;
  }

 private:
  DaemonContext* daemon_;
  Identify identify_;
};

void Configure(grpc::ServerBuilder& builder) {
  // With gRPC's default, a second daemon would silently share a port that is in use.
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

// One gRPC server with the daemon's services. All its connections are of one kind, the owner's or
// other people's, so a call's rights never depend on matching it to its connection.
class Entrance {
 public:
  // The embedded daemon has no `reads`.
  Entrance(RunRegistry& runs, ClientGate& gate, ReadPool* reads, const Identify& identify)
      : ingest_(runs, gate, identify),
        status_(runs.context(), identify),
        silences_(runs.context(), identify) {
    if (reads != nullptr) reads_.emplace(*reads, identify);
  }

  // Allow 200 ms for final responses.
  ~Entrance() {
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }

  // With no `address` it has only the connections that Take() gives it. Returns the port.
  absl::StatusOr<int> Open(const std::string& address = "",
                           const std::shared_ptr<grpc::ServerCredentials>& security =
                               grpc::InsecureServerCredentials()) {
    grpc::ServerBuilder builder;
    Configure(builder);
    int port = 0;
    if (!address.empty()) builder.AddListeningPort(address, security, &port);
    builder.RegisterService(&ingest_);
    builder.RegisterService(&status_);
    if (reads_) builder.RegisterService(&silences_).RegisterCallbackGenericService(&*reads_);
    server_ = builder.BuildAndStart();
    if (!server_ || (port == 0 && !address.empty()))
      return absl::UnavailableError("cannot listen on " + address);
    for (const char* service : {v1::Ingest::service_full_name(), v1::Status::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    return port;
  }

  void Take(int connection) { grpc::AddInsecureChannelFromFd(server_.get(), connection); }
  void ReportNotServing() { server_->GetHealthCheckService()->SetServingStatus(false); }

 private:
  IngestService ingest_;
  StatusService status_;
  SilencesService silences_;
  std::optional<ReadService> reads_;
  std::unique_ptr<grpc::Server> server_;
};

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(DaemonOptions options) : runs_(std::move(options)) {}

  absl::Status Listen(const std::string& address) {
    // gRPC would not say why it cannot listen, and succeeds if only one of a name's addresses is
    // free.
    SUMMARYD_RETURN_IF_ERROR(CheckCanListen(address));
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    address_ = address;
    const DaemonOptions& options = runs_.context().options;
    if (options.embedded()) return ListenAgain();
    read_pool_ = std::make_unique<ReadPool>(ReadsOf(options.logdir));
    runs_.ExpectOpenStreams();
    const bool is_unix = address.starts_with("unix:");
    SUMMARYD_ASSIGN_OR_RETURN(const int port, options.access.mode == Access::Mode::kLocal || is_unix
                                                  ? ListenByUser()
                                                  : ListenToAll());
    if (!is_unix) address_ = absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
    reader_address_.NoteListening(address_, options.access.tokens.get());
    runs_.ResumeDeliveries();
    return socket_ ? socket_->Publish(SocketName(address_)) : absl::OkStatus();
  }

  // The embedded daemon's socket is in a folder that only its user can enter.
  absl::Status ListenAgain() override { return AddOwnersEntrance().Open(address_).status(); }

  const std::string& address() const override { return address_; }
  RunRegistry& runs() override { return runs_; }
  Reads reads() const override { return read_pool_->reads; }
  void ReportNotServing() override {
    for (Entrance& entrance : entrances_) entrance.ReportNotServing();
  }

 private:
  Entrance& AddOwnersEntrance() {
    return entrances_.emplace_back(
        runs_, gate_, read_pool_.get(),
        [this, own = UserName(geteuid())](const grpc::CallbackServerContext& context) {
          const MutexLock lock(mutex_);
          return Caller(roots_peers_.contains(context.peer()) ? "root" : own);
        });
  }

  Entrance& AddOthersEntrance() {
    return entrances_.emplace_back(
        runs_, gate_, read_pool_.get(), [this](const grpc::CallbackServerContext& context) {
          Caller caller(runs_.context().options.access, MetadataOf(context, kTokenMetadataKey));
          if (const absl::StatusOr<Token> token = caller.Identify(); token.ok())
            reader_address_.NoteCall(*token, MetadataOf(context, kAddressMetadataKey));
          return caller;
        });
  }

  // The daemon's own user and root get in as the owner, and any other peer as an unknown one.
  absl::StatusOr<int> ListenByUser() {
    SUMMARYD_ASSIGN_OR_RETURN(listener_, LocalListener::Bind(address_));
    Entrance& owners = AddOwnersEntrance();
    SUMMARYD_RETURN_IF_ERROR(owners.Open().status());
    Entrance& others = AddOthersEntrance();
    SUMMARYD_RETURN_IF_ERROR(others.Open().status());
    listener_->Start([this, &owners, &others](int connection, std::optional<uid_t> user) {
      {
        const std::string peer = absl::StrCat("fd:", connection);  // As gRPC will name it.
        const MutexLock lock(mutex_);
        roots_peers_.erase(peer);
        if (user == 0U) roots_peers_.insert(peer);
      }
      (user == 0U || user == geteuid() ? owners : others).Take(connection);
    });
    return listener_->port();
  }

  // Every TCP caller is an unknown one, and the owner has a private socket.
  absl::StatusOr<int> ListenToAll() {
    const Access& access = runs_.context().options.access;
    SUMMARYD_ASSIGN_OR_RETURN(socket_, PrivateSocket::In(access.keys));
    SUMMARYD_RETURN_IF_ERROR(AddOwnersEntrance().Open(socket_->address()).status());
    return AddOthersEntrance().Open(address_, SecurityOf(access));
  }

  RunRegistry runs_;
  ReaderAddress reader_address_{
      [this](const std::string& address) { runs_.context().policies.SetAddress(address); }};
  ClientGate gate_{ClientGate::Limits()};
  Mutex mutex_;
  std::set<std::string> roots_peers_ ABSL_GUARDED_BY(mutex_);  // Only to name a caller in the log.
  std::unique_ptr<PrivateSocket> socket_;
  std::unique_ptr<ReadPool> read_pool_;
  std::list<Entrance> entrances_;
  std::unique_ptr<LocalListener> listener_;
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
