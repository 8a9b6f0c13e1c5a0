#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "summaryd/base/url.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/tensorboard.h"
#include "summaryd/config/config_file.h"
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
sigset_t BlockSignals(bool can_reload) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    // A hangup that nohup has us ignore must not stop us, but may reload.
    struct sigaction current{};
    sigaction(number, nullptr, &current);
    if (number != SIGHUP || can_reload || current.sa_handler != SIG_IGN)
      sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

// A daemon that cannot reach a receiver should not seem to be in order, so all must be set.
absl::StatusOr<Config> ReadConfig(const ServeFlags& flags) {
  LoadedConfig loaded = flags.config.empty() ? LoadedConfig() : LoadConfig(flags.config);
  const std::vector<std::string>& problems = loaded.errors.empty() ? loaded.unset : loaded.errors;
  if (!problems.empty()) return absl::InvalidArgumentError(absl::StrJoin(problems, "; "));
  if (!flags.webhook.empty() && !ParseHttpUrl(flags.webhook)) {
    return Invalid("the webhook is not an http:// or https:// URL");
  }
  AddDefaultWebhook(flags.webhook, loaded.config);
  return loaded.config;
}

void Reload(const ServeFlags& flags, Server& server) {
  absl::StatusOr<Config> config = ReadConfig(flags);
  if (!config.ok()) {
    server.context().board.NoteError(
        "", "the old config stays in force: " + MessageOf(config.status()));
    return;
  }
  server.Reconfigure(*std::move(config));
  spdlog::info("reloaded {}", Printable(flags.config, 600));
}

absl::Status RunServer(const ServeFlags& flags) {
  const bool can_reload = !flags.config.empty();
  const sigset_t signals = BlockSignals(can_reload);
  DaemonOptions options;
  SUMMARYD_ASSIGN_OR_RETURN(options.config, ReadConfig(flags));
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
    const auto on_url = [&policies = server->context().policies](const std::string& url) {
      policies.SetTensorBoardUrl(url);
      std::cout << "summaryd: TensorBoard is at " << url << '\n' << std::flush;
    };
    SUMMARYD_ASSIGN_OR_RETURN(tensorboard,
                              TensorBoard::Start(tensorboard_program, options.logdir, on_url));
  }

  for (int number = 0; sigwait(&signals, &number) == 0 && number == SIGHUP && can_reload;) {
    Reload(flags, *server);
  }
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
