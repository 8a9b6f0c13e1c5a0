#include "summaryd/cli/shipping.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>

#include "runtime/base/status.h"
#include "summaryd/ingest/server.h"

namespace summaryd::cli {
namespace {

std::atomic<bool> stop_requested = false;

void OnStopSignal(int /*number*/) { stop_requested = true; }

}  // namespace

ShippingReport ShipFromThisProcess(Shipper::Options options, Duration retry_time) {
  for (const int number : {SIGTERM, SIGINT, SIGHUP})
    static_cast<void>(std::signal(number, OnStopSignal));
  options.stop = &stop_requested;
  const std::unique_ptr<Transport> transport = NewGrpcTransport();
  options.route.transport = transport.get();

  // The job's directory is private to its owner. A relative name fits a socket's 108 bytes.
  const std::string job_path = options.job->path();
  const absl::Status moved =
      chdir(job_path.c_str()) == 0 ? absl::OkStatus() : SystemError("enter", job_path);
  std::unique_ptr<Server> daemon;
  options.route.embedded_address = [&]() -> absl::StatusOr<std::string> {
    SUMMARYD_RETURN_IF_ERROR(moved);
    if (!daemon) {
      SUMMARYD_ASSIGN_OR_RETURN(daemon, Server::Start("unix:socket", {}));
    }
    return daemon->address();
  };

  ShippingReport report = Shipper(std::move(options)).Run();
  if (daemon) {
    if (!stop_requested) daemon->runs().Drain(retry_time, /*await_retries=*/true);
    // A daemon that is stuck on its disk cannot be joined, and must not keep the process alive.
    if (!daemon->runs().Drain(std::chrono::seconds(6), /*await_retries=*/false)) {
      spdlog::error("the embedded daemon did not stop");
      _exit(1);
    }
  }
  return report;
}

}  // namespace summaryd::cli
