// The Shipper's view of the network, which keeps gRPC's headers in one file.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace summaryd {

// Both ends ping a silent connection this often, and drop it if the answer takes this long.
inline constexpr int kKeepaliveMs = 10'000;
inline constexpr int kKeepaliveTimeoutMs = 20'000;

struct Endpoint {
  std::string address;
  // The file is read anew for each call, so a job outlives its token. Empty: no TLS.
  std::string credentials_path;
};

// One Ship call. No method blocks. Destroying it cancels the call. Not thread-safe.
class ShipCall {
 public:
  struct Inbox {
    std::vector<std::string> responses;  // Each a summaryd.v1.ShipResponse.
    std::optional<absl::Status> end;     // Set once the call is over.
  };

  virtual ~ShipCall() = default;

  // False while the last request is still on its way out.
  virtual bool CanSend() = 0;
  // Takes a summaryd.v1.ShipRequest. Needs CanSend().
  virtual void Send(std::string request) = 0;
  // What arrived since the last time.
  virtual Inbox Poll() = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Calls `wake`, from any thread, whenever the call has news, for as long as it exists.
  // Trouble with TLS or the token is Unauthenticated, here or as the call's end.
  virtual absl::StatusOr<std::unique_ptr<ShipCall>> StartCall(const Endpoint& endpoint,
                                                              const std::string& run,
                                                              std::function<void()> wake) = 0;
};

std::unique_ptr<Transport> NewGrpcTransport();

// The metadata that names a call's run, percent-encoded.
inline constexpr const char* kRunMetadataKey = "summaryd-run";
// The one that holds "Bearer <token>".
inline constexpr const char* kTokenMetadataKey = "authorization";

// The one that holds the address by which the caller came, percent-encoded.
inline constexpr const char* kAddressMetadataKey = "summaryd-address";

// One blocking unary call of `method`, such as "/summaryd.v1.Status/GetStatus".
absl::StatusOr<std::string> CallUnary(const Endpoint& endpoint, const std::string& method,
                                      std::string request, std::chrono::milliseconds timeout);

// Keeps gRPC's and Protobuf's own messages off stderr, unless GRPC_VERBOSITY asks for them.
// What matters reaches us as a status.
void SilenceLibraryLogs();

}  // namespace summaryd
