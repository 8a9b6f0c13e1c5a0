#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "summaryd/daemon/run_registry.h"
#include "summaryd/provider/reads.h"

namespace summaryd {

// A daemon behind gRPC: Ingest, Status, Silences, reads, health and reflection. Keeps gRPC's
// headers to itself.
class Server {
 public:
  // Listens on "host:port" or "unix:path". Port 0 picks a free one. Unless its access is local,
  // it also has a Unix socket in the keys folder.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& address,
                                                       DaemonOptions options);

  // Cancels the calls that are still open.
  virtual ~Server() = default;

  // With the port that was picked.
  virtual const std::string& address() const = 0;

  virtual RunRegistry& runs() = 0;
  // The reads of this daemon's logdir. The embedded daemon has none.
  virtual Reads reads() const = 0;

  // For the embedded daemon: makes its socket anew, after someone has deleted the file.
  virtual absl::Status ListenAgain() = 0;

  // For health checks, from here on.
  virtual void ReportNotServing() = 0;
};

}  // namespace summaryd
