#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "summaryd/cli/commands.h"
#include "summaryd/cli/tensorboard.h"
#include "summaryd/ingest/server.h"

namespace summaryd::cli {
namespace {

constexpr Duration kDrainTimeout = std::chrono::seconds(8);

// Returns the absolute path, having made sure that files can be made there.
absl::StatusOr<std::string> PrepareLogdir(const std::string& logdir) {
  if (logdir.empty()) return Invalid("--logdir is empty");
  if (logdir.find("://") != std::string::npos)
    return Invalid("the logdir %s is not a path on this machine", logdir);
  std::error_code error;
  std::filesystem::create_directories(logdir, error);
  if (error) return SystemError("create the logdir", logdir, error.value());
  std::string path = std::filesystem::canonical(logdir, error);
  std::string probe = path + "/.summaryd-probe-XXXXXX";
  const Fd file(error ? -1 : mkstemp(probe.data()));
  if (!file.valid())
    return SystemError("write to the logdir", logdir, error ? error.value() : errno);
  unlink(probe.c_str());
  return path;
}

// Comes before any thread starts, so that all inherit the mask and the signals wait for sigwait().
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    // A hangup that nohup has us ignore stays ignored.
    struct sigaction current{};
    sigaction(number, nullptr, &current);
    if (number != SIGHUP || current.sa_handler != SIG_IGN) sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status RunServer(const ServeFlags& flags) {
  const sigset_t signals = BlockStopSignals();
  DaemonOptions options;
  options.webhook = flags.webhook;
  if (!flags.webhook.empty()) SUMMARYD_RETURN_IF_ERROR(CheckWebhookUrl(flags.webhook));
  std::string tensorboard_program;
  if (flags.tensorboard) {
    SUMMARYD_ASSIGN_OR_RETURN(tensorboard_program, FindTensorBoard(flags.program));
  }
  SUMMARYD_ASSIGN_OR_RETURN(options.logdir, PrepareLogdir(flags.logdir));
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(flags.listen, options));
  std::cout << "summaryd: listening on " << server->address() << ", writing to " << options.logdir
            << '\n'
            << std::flush;

  std::unique_ptr<TensorBoard> tensorboard;
  if (flags.tensorboard) {
    SUMMARYD_ASSIGN_OR_RETURN(tensorboard, TensorBoard::Start(tensorboard_program, options.logdir));
  }

  int number = 0;
  sigwait(&signals, &number);
  spdlog::info("draining");
  const bool drained = server->Drain(kDrainTimeout, /*await_retries=*/false);
  tensorboard.reset();
  if (!drained) {
    // A thread is stuck on the disk, so there is no joining it. The spools keep what is unsynced.
    spdlog::error("gave up draining; jobs will send again what was not synced");
    _exit(1);
  }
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
