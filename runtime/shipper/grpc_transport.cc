#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <map>

#include "absl/strings/ascii.h"
#include "runtime/base/mutex.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"
#include "runtime/shipper/grpc_bytes.h"
#include "runtime/shipper/transport.h"

namespace summaryd {
namespace {

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  const bool unix_socket = address.starts_with("unix:");
  grpc::ChannelArguments arguments;
  if (unix_socket || IsLoopback(HostOf(address))) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A new channel must really connect anew: the Shipper keeps the backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(64 << 20);
  return grpc::CreateCustomChannel(unix_socket ? address : "dns:///" + address,
                                   grpc::InsecureChannelCredentials(), arguments);
}

// Keeps itself alive until gRPC is done with it, which may be after its owner let go.
class Reactor final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  static std::shared_ptr<Reactor> Start(const std::shared_ptr<grpc::Channel>& channel,
                                        const std::string& run, std::function<void()> wake) {
    auto reactor = std::make_shared<Reactor>();
    {
      const MutexLock lock(reactor->mutex_);
      reactor->self_ = reactor;
      reactor->wake_ = std::move(wake);
    }
    reactor->context_.AddMetadata(kRunMetadataKey,
                                  PercentEncode(run, R"(!"#$&'()*+,-./:;<=>?@[\]^_`{|}~)"));
    grpc::GenericStub(channel).PrepareBidiStreamingCall(
        &reactor->context_, "/summaryd.v1.Ingest/Ship", {}, reactor.get());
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
  explicit GrpcCall(std::shared_ptr<Reactor> reactor) : reactor_(std::move(reactor)) {}
  ~GrpcCall() override { reactor_->Cancel(); }

  bool CanSend() override { return reactor_->CanSend(); }
  void Send(std::string request) override { reactor_->Send(std::move(request)); }
  Inbox Poll() override { return reactor_->Poll(); }

 private:
  std::shared_ptr<Reactor> reactor_;
};

class GrpcTransport final : public Transport {
 public:
  std::unique_ptr<ShipCall> StartCall(const std::string& address, const std::string& run,
                                      std::function<void()> wake) override {
    std::shared_ptr<grpc::Channel>& channel = channels_[address];
    // The old one goes last: were there no channel at all, gRPC would stop its threads.
    if (!channel || channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      channel = Connect(address);
    }
    return std::make_unique<GrpcCall>(Reactor::Start(channel, run, std::move(wake)));
  }

 private:
  std::map<std::string, std::shared_ptr<grpc::Channel>> channels_;
};

}  // namespace

std::unique_ptr<Transport> NewGrpcTransport() { return std::make_unique<GrpcTransport>(); }

absl::StatusOr<std::string> CallUnary(const std::string& address, const std::string& method,
                                      std::string request, std::chrono::milliseconds timeout) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  grpc::CompletionQueue queue;
  grpc::GenericStub stub(Connect(address));
  const auto call = stub.PrepareUnaryCall(&context, method, ToBuffer(std::move(request)), &queue);
  grpc::ByteBuffer response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (!status.ok()) return FromGrpc(status);
  return ToBytes(response);
}

void SilenceLibraryLogs() {
  if (GetEnv("GRPC_VERBOSITY")) return;
  gpr_set_log_function([](gpr_log_func_args* /*message*/) {});
  google::protobuf::SetLogHandler(nullptr);
}

}  // namespace summaryd
