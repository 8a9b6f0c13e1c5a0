#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "summaryd/daemon/context.h"

namespace summaryd {

// Offers the daemon's Prometheus metrics over HTTP for as long as it lives. No label holds a name
// that a client chose.
class MetricsServer {
 public:
  // `daemon` outlives it.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& address,
                                                              const DaemonContext& daemon);
  virtual ~MetricsServer() = default;

  virtual std::string url() const = 0;
};

}  // namespace summaryd
