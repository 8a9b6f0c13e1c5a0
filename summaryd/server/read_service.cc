#include "summaryd/server/read_service.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <unistd.h>

#include "runtime/base/limits.h"
#include "summaryd/access/local_listener.h"
#include "summaryd/server/viewer_port.h"
#include "summaryd/shipper/grpc_bytes.h"

namespace summaryd {
namespace {

constexpr int kMaxReads = 64;
constexpr size_t kMaxReadRequestBytes = 4 * kMiB;

// Deletes itself.
class ReadReactor final : public grpc::ServerGenericBidiReactor {
 public:
  ReadReactor(ReadPool& pool, Caller caller, std::string method)
      : pool_(&pool),
        call_{.caller = std::move(caller), .method = std::move(method), .request = ""} {
    if (const absl::Status known = call_.caller.Authenticate(); known.ok()) {
      StartRead(&buffer_);
    } else {
      Finish(ToGrpc(known));
    }
  }

 private:
  void OnReadDone(bool ok) override {
    is_counted_ = true;
    if (++pool_->calls > kMaxReads) {
      Finish(ToGrpc(absl::ResourceExhaustedError("the limit of 64 reads at once is reached")));
    } else if (!ok || buffer_.Length() > kMaxReadRequestBytes) {
      Finish(ToGrpc(Invalid("a read takes one request, within the limit of 4 MiB")));
    } else {
      call_.request = ToBytes(buffer_);
      call_.arrived = Now();
      pool_->threads.Post([this] { Answer(); });
    }
  }

  void Answer() {
    GiveWayToOtherThreads();
    absl::StatusOr<std::string> answer =
        is_cancelled_ ? absl::CancelledError() : pool_->reads(call_);
    if (answer.ok()) {
      buffer_ = ToBuffer(*std::move(answer));
      StartWriteAndFinish(&buffer_, {}, grpc::Status::OK);
    } else {
      Finish(ToGrpc(answer.status()));
    }
  }

  void OnCancel() override { is_cancelled_ = true; }

  void OnDone() override {
    if (is_counted_) --pool_->calls;
    delete this;
  }

  ReadPool* pool_;
  ReadCall call_;
  grpc::ByteBuffer buffer_;
  bool is_counted_ = false;
  std::atomic<bool> is_cancelled_ = false;
};

class GrpcViewerPort final : public ViewerPort {
 public:
  GrpcViewerPort(Reads reads, std::unique_ptr<LocalListener> listener)
      : pool_(std::move(reads)),
        service_(pool_, [](const grpc::CallbackServerContext&) { return Caller(); }),
        server_(grpc::ServerBuilder().RegisterCallbackGenericService(&service_).BuildAndStart()),
        listener_(std::move(listener)) {
    listener_->Start([this](int connection, std::optional<uid_t> user) {
      if (user == geteuid()) {
        grpc::AddInsecureChannelFromFd(server_.get(), connection);
      } else {
        close(connection);
      }
    });
  }

  ~GrpcViewerPort() override {
    listener_.reset();
    server_->Shutdown(std::chrono::system_clock::now());
  }

  int port() const override { return listener_->port(); }

 private:
  ReadPool pool_;
  ReadService service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<LocalListener> listener_;
};

}  // namespace

grpc::ServerGenericBidiReactor* ReadService::CreateReactor(
    grpc::GenericCallbackServerContext* context) {
  return new ReadReactor(*pool_, identify_(*context), context->method());
}

absl::StatusOr<std::unique_ptr<ViewerPort>> ViewerPort::Open(Reads reads) {
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<LocalListener> listener,
                            LocalListener::Bind("127.0.0.1:0"));
  return std::make_unique<GrpcViewerPort>(std::move(reads), std::move(listener));
}

}  // namespace summaryd
