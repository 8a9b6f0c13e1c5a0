#include "summaryd/cli/shipping.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>

#include "runtime/base/status.h"
#include "summaryd/server/server.h"

namespace summaryd::cli {
namespace {

std::atomic<bool> stop_requested = false;

void OnStopSignal(int /*number*/) { stop_requested = true; }

}  // namespace

ShippingReport ShipFromThisProcess(Shipper::Options options) {
  for (const int number : {SIGTERM, SIGINT, SIGHUP})
    static_cast<void>(std::signal(number, OnStopSignal));
  options.stop = &stop_requested;
  const std::unique_ptr<Transport> transport = NewGrpcTransport();
  options.route.transport = transport.get();

  // The job's directory is private to its owner. A relative name fits a socket's 108 bytes.
  const std::string job_path = options.job->path();
  const absl::Status moved =
      chdir(job_path.c_str()) == 0 ? absl::OkStatus() : SystemError("enter", job_path);
  const bool trust_environment = options.route.trust_environment;
  std::unique_ptr<Server> daemon;
  options.route.embedded_address = [&]() -> absl::StatusOr<std::string> {
    SUMMARYD_RETURN_IF_ERROR(moved);
    // A tmp cleaner may have deleted the socket. If it deleted the whole folder, no new socket can
    // be made, and only the open connection still works.
    if (daemon && access("socket", F_OK) != 0 && access("job", F_OK) == 0) {
      SUMMARYD_RETURN_IF_ERROR(daemon->ListenAgain());
    }
    if (!daemon) {
      DaemonOptions daemon_options;
      daemon_options.trust_environment = trust_environment;
      SUMMARYD_ASSIGN_OR_RETURN(daemon, Server::Start("unix:socket", daemon_options));
    }
    return daemon->address();
  };

  ShippingReport report = Shipper(std::move(options)).Run();
  // A daemon that is stuck on its disk cannot be joined, and must not keep the process alive.
  if (daemon && !daemon->runs().Drain(std::chrono::seconds(6))) {
    spdlog::error("the embedded daemon did not stop");
    _exit(1);
  }
  return report;
}

}  // namespace summaryd::cli
