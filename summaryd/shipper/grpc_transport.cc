#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <future>
#include <map>

#include "absl/strings/str_cat.h"
#include "runtime/base/clock.h"
#include "runtime/base/mutex.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/base/issuers.h"
#include "summaryd/shipper/grpc_bytes.h"
#include "summaryd/shipper/tls_probe.h"
#include "summaryd/shipper/transport.h"

namespace summaryd {
namespace {

// A daemon's address, and the credentials for it.
struct Target {
  static absl::StatusOr<Target> Of(const Endpoint& endpoint) {
    Target target = {.address = endpoint.address, .credentials = std::nullopt};
    if (!endpoint.credentials_path.empty() && !endpoint.address.starts_with("unix:")) {
      SUMMARYD_ASSIGN_OR_RETURN(target.credentials, ReadCredentials(endpoint.credentials_path));
    }
    return target;
  }

  // The same for targets that can share a connection.
  std::string Key() const {
    const Credentials trust = credentials.value_or(Credentials());
    return absl::StrCat(address, " ", trust.server_name, " ", trust.trusted);
  }

  void Sign(grpc::ClientContext& context) const {
    if (!credentials) return;
    context.AddMetadata(kTokenMetadataKey, "Bearer " + credentials->token);
    context.AddMetadata(kAddressMetadataKey, PercentEncode(address, ".:-_[]"));
  }

  std::string address;
  std::optional<Credentials> credentials;
};

std::shared_ptr<grpc::Channel> Connect(const Target& target) {
  const std::string& address = target.address;
  const bool unix_socket = address.starts_with("unix:");
  grpc::ChannelArguments arguments;
  if (unix_socket || IsLoopback(HostOf(address))) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A new channel must really connect anew: the Shipper keeps the backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(256 << 20);
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
  if (target.credentials) {
    // The certificate's name is the same at every address, such as that of a tunnel.
    arguments.SetSslTargetNameOverride(target.credentials->server_name);
    grpc::SslCredentialsOptions options;
    options.pem_root_certs = target.credentials->trusted;
    if (options.pem_root_certs.empty())
      options.pem_root_certs = ReadSmallFile(SystemIssuersFile(), 16 << 20).value_or("");
    security = grpc::SslCredentials(options);
  }
  return grpc::CreateCustomChannel(unix_socket ? address : "dns:///" + address, security,
                                   arguments);
}

// For unary calls. It lasts as long as the process, or until it fails.
std::shared_ptr<grpc::Channel> SharedChannel(const Target& target) {
  static auto& mutex = *new Mutex();
  static auto& channels = *new std::map<std::string, std::shared_ptr<grpc::Channel>>();
  const MutexLock lock(mutex);
  std::shared_ptr<grpc::Channel>& channel = channels[target.Key()];
  if (!channel || channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE)
    channel = Connect(target);
  return channel;
}

// What the calls to one target share.
struct Link {
  // Calls that fail within a second of a probe share its result.
  std::shared_future<absl::Status> Probe() {
    if (!probe.valid() || (IsReady(probe) && Now() > probed + std::chrono::seconds(1))) {
      probe = std::async(std::launch::async, ProbeTls, target.address, target.credentials);
      probed = Now();
    }
    return probe;
  }
  static bool IsReady(const std::shared_future<absl::Status>& result) {
    return result.wait_for(Duration()) == std::future_status::ready;
  }

  Target target;
  std::shared_ptr<grpc::Channel> channel;
  std::shared_future<absl::Status> probe;
  Instant probed;
};

// Keeps itself alive until gRPC is done with it, which may be after its owner let go.
class Reactor final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  static std::shared_ptr<Reactor> Start(const Link& link, const Target& target,
                                        const std::string& run, std::function<void()> wake) {
    auto reactor = std::make_shared<Reactor>();
    {
      const MutexLock lock(reactor->mutex_);
      reactor->self_ = reactor;
      reactor->wake_ = std::move(wake);
    }
    reactor->context_.AddMetadata(kRunMetadataKey,
                                  PercentEncode(run, R"(!"#$&'()*+,-./:;<=>?@[\]^_`{|}~)"));
    target.Sign(reactor->context_);
    grpc::GenericStub(link.channel)
        .PrepareBidiStreamingCall(&reactor->context_, "/summaryd.v1.Ingest/Ship", {},
                                  reactor.get());
    // Writes start outside the reactions, so the call must be held open for them.
    reactor->AddHold();
    reactor->StartRead(&reactor->response_);
    reactor->StartCall();
    return reactor;
  }

  bool CanSend() {
    const MutexLock lock(mutex_);
    return held_ && !writing_;
  }

  void Send(std::string request) {
    {
      const MutexLock lock(mutex_);
      writing_ = true;
      request_ = ToBuffer(std::move(request));
    }
    StartWrite(&request_);
  }

  ShipCall::Inbox Poll() {
    ShipCall::Inbox inbox;
    bool over = false;
    {
      const MutexLock lock(mutex_);
      inbox = std::exchange(inbox_, {});
      over = reads_ended_;
    }
    if (over) LetGo();
    return inbox;
  }

  void Cancel() {
    {
      const MutexLock lock(mutex_);
      wake_ = [] {};
    }
    context_.TryCancel();
    LetGo();
  }

 private:
  void LetGo() {
    if (std::exchange(held_, false)) RemoveHold();
  }

  void OnWriteDone(bool ok) override {
    const MutexLock lock(mutex_);
    request_.Clear();
    writing_ = !ok;
    wake_();
  }

  void OnReadDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      if (ok) inbox_.responses.push_back(ToBytes(response_));
      reads_ended_ = !ok;
      wake_();
    }
    if (ok) StartRead(&response_);
  }

  void OnDone(const grpc::Status& status) override {
    std::shared_ptr<Reactor> self;
    const MutexLock lock(mutex_);
    self = std::move(self_);
    inbox_.end = FromGrpc(status);
    wake_();
  }

  grpc::ClientContext context_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
  bool held_ = true;  // Only the owner's thread touches it.

  Mutex mutex_;
  std::shared_ptr<Reactor> self_ ABSL_GUARDED_BY(mutex_);
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
  ShipCall::Inbox inbox_ ABSL_GUARDED_BY(mutex_);
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool reads_ended_ ABSL_GUARDED_BY(mutex_) = false;
};

class GrpcCall final : public ShipCall {
 public:
  GrpcCall(Link& link, std::shared_ptr<Reactor> reactor)
      : link_(&link), reactor_(std::move(reactor)) {}
  ~GrpcCall() override { reactor_->Cancel(); }

  bool CanSend() override { return reactor_->CanSend(); }
  void Send(std::string request) override { reactor_->Send(std::move(request)); }

  Inbox Poll() override {
    Inbox inbox = reactor_->Poll();
    answered_ |= !inbox.responses.empty();
    if (inbox.end && !answered_ && MayBeTls(link_->target.address, *inbox.end)) {
      failure_ = *std::exchange(inbox.end, std::nullopt);
      probe_ = link_->Probe();
    }
    if (probe_.valid() && Link::IsReady(probe_))
      inbox.end = probe_.get().ok() ? failure_ : probe_.get();
    return inbox;
  }

 private:
  Link* link_;
  std::shared_ptr<Reactor> reactor_;
  bool answered_ = false;
  absl::Status failure_;
  std::shared_future<absl::Status> probe_;
};

class GrpcTransport final : public Transport {
 public:
  absl::StatusOr<std::unique_ptr<ShipCall>> StartCall(const Endpoint& endpoint,
                                                      const std::string& run,
                                                      std::function<void()> wake) override {
    SUMMARYD_ASSIGN_OR_RETURN(const Target target, Target::Of(endpoint));
    Link& link = links_[target.Key()];
    // Make the new channel before dropping the old one. With no channel at all, gRPC would stop its
    // threads.
    if (!link.channel || link.channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      link.target = target;
      link.channel = Connect(target);
    }
    return std::make_unique<GrpcCall>(link, Reactor::Start(link, target, run, std::move(wake)));
  }

 private:
  std::map<std::string, Link> links_;
};

}  // namespace

std::unique_ptr<Transport> NewGrpcTransport() { return std::make_unique<GrpcTransport>(); }

absl::StatusOr<std::string> CallUnary(const Endpoint& endpoint, const std::string& method,
                                      std::string request, std::chrono::milliseconds timeout) {
  SUMMARYD_ASSIGN_OR_RETURN(const Target target, Target::Of(endpoint));
  grpc::ClientContext context;
  target.Sign(context);
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  grpc::CompletionQueue queue;
  grpc::GenericStub stub(SharedChannel(target));
  const auto call = stub.PrepareUnaryCall(&context, method, ToBuffer(std::move(request)), &queue);
  grpc::ByteBuffer response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (status.ok()) return ToBytes(response);
  if (MayBeTls(target.address, FromGrpc(status))) {
    SUMMARYD_RETURN_IF_ERROR(ProbeTls(target.address, target.credentials));
  }
  return FromGrpc(status);
}

}  // namespace summaryd
