#include <spdlog/spdlog.h>

#include <iostream>

#include "summaryd/base/sockets.h"
#include "summaryd/cli/daemon.h"
#include "summaryd/server/metrics.h"
#include "summaryd/server/server.h"

namespace summaryd::cli {
namespace {

absl::StatusOr<Access> AccessOf(const ServeFlags& flags) {
  SUMMARYD_ASSIGN_OR_RETURN(const bool local, IsLocalOnly(flags.listen));
  Access access;
  if (flags.tls && flags.listen.starts_with("unix:"))
    return Invalid("--tls needs --listen HOST:PORT");
  if (local && !flags.tls && !flags.insecure) return access;
  access.keys = flags.keys.empty() ? DefaultKeysFolder() : flags.keys;
  if (flags.insecure) {
    access.mode = Access::Mode::kInsecure;
    spdlog::warn("--insecure: whoever can reach {} can write runs and raise alerts", flags.listen);
    SUMMARYD_RETURN_IF_ERROR(MakeKeysFolder(access.keys));
    return access;
  }
  access.mode = Access::Mode::kTls;
  access.tokens = std::make_shared<Tokens>(access.keys);
  const absl::StatusOr<Certificate> certificate = LoadCertificate(access.keys);
  if (absl::IsNotFound(certificate.status())) {
    return Invalid(
        "listening on %s needs TLS and tokens, and %s has no certificate. Run `summaryd token` "
        "first%s",
        flags.listen, access.keys, local ? "" : ", or pass --insecure to do without");
  }
  SUMMARYD_ASSIGN_OR_RETURN(access.certificate, certificate);
  if (!certificate->expired.empty())
    spdlog::error("the certificate in {} expired on {}, so jobs will not trust it", access.keys,
                  certificate->expired);
  return access;
}

absl::Status RunServer(const ServeFlags& flags) {
  Daemon daemon(flags.daemon);
  SUMMARYD_ASSIGN_OR_RETURN(const Access access, AccessOf(flags));
  if (!flags.metrics.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(const bool local, IsLocalOnly(flags.metrics));
    if (!local && !flags.insecure_metrics)
      return Invalid(
          "the metrics have no TLS and no token, so offering them on %s needs --insecure-metrics",
          flags.metrics);
  }
  SUMMARYD_ASSIGN_OR_RETURN(DaemonOptions options, daemon.Prepare(flags.daemon.logdir));
  options.access = access;
  options.remember_streams = true;
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(flags.listen, options));
  std::unique_ptr<MetricsServer> metrics;
  if (!flags.metrics.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(metrics,
                              MetricsServer::Start(flags.metrics, server->runs().context()));
  }
  std::cout << "summaryd: listening on " << server->address() << ", writing to " << options.logdir
            << '\n'
            << std::flush;
  if (metrics) std::cout << "summaryd: metrics are at " << metrics->url() << '\n' << std::flush;
  if (access.mode == Access::Mode::kTls)
    spdlog::info("jobs need TLS and a token of {}", access.keys);
  SUMMARYD_RETURN_IF_ERROR(daemon.StartTensorBoard(server->runs().context(), server->reads()));
  while (daemon.Wait(server->runs(), std::chrono::hours(1))) {
  }
  server->ReportNotServing();
  daemon.Stop(server->runs());
  metrics.reset();
  server.reset();
  spdlog::info("stopped");
  return absl::OkStatus();
}

}  // namespace

int Serve(const ServeFlags& flags) {
  const absl::Status status = RunServer(flags);
  return status.ok() ? 0 : Fail(status);
}

}  // namespace summaryd::cli
