#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "summaryd/ingest/context.h"

namespace summaryd {

// A daemon behind gRPC: Ingest, Status, Silences, health and reflection. Keeps gRPC's headers to
// itself.
class Server {
 public:
  // Listens on "host:port" or "unix:path". Port 0 picks a free one.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& address,
                                                       DaemonOptions options);

  // Cancels the calls that are still open.
  virtual ~Server() = default;

  // With the port that was picked.
  virtual const std::string& address() const = 0;

  // As RunRegistry's.
  virtual void Reconfigure(Config config) = 0;
  virtual DaemonContext& context() = 0;

  // As RunRegistry::Drain(). Health checks report NOT_SERVING from here on.
  virtual bool Drain(Duration timeout, bool await_retries) = 0;
};

}  // namespace summaryd
