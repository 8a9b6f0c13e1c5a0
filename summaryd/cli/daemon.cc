#include "summaryd/cli/daemon.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "summaryd/access/reader_address.h"
#include "summaryd/base/url.h"
#include "summaryd/config/config_file.h"
#include "summaryd/config/words.h"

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

// TensorBoard's `url`, with the host of the daemon's `address` if TensorBoard listens there too.
// One that listens on loopback keeps its URL, since no other name leads to it.
std::string UrlForReaders(std::string url, const std::string& address) {
  const size_t start = url.find("//") + 2;
  const std::string authority = url.substr(start, url.find('/', start) - start);
  const std::string_view host = HostOf(authority);
  const bool is_lab_daemon =
      !address.empty() && !address.starts_with("unix:") && !IsLoopback(HostOf(address));
  // With --bind_all, TensorBoard prints this machine's name.
  const bool listens_everywhere = IsAnyHost(host) || (host == HostName() && !IsLoopback(host));
  if (!listens_everywhere) {
    if (is_lab_daemon && IsLoopback(host))
      spdlog::info("only this host reaches that TensorBoard; for other links, set tensorboard_url");
    return url;
  }
  return url.replace(start, authority.rfind(':'),
                     is_lab_daemon ? address.substr(0, address.rfind(':')) : HostName());
}

}  // namespace

Daemon::Daemon(const DaemonFlags& flags) : flags_(&flags) {
  sigemptyset(&signals_);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    // Under nohup, SIGHUP must not stop the daemon, but may still reload the config.
    struct sigaction current{};
    sigaction(number, nullptr, &current);
    if (number != SIGHUP || !flags.config.empty() || current.sa_handler != SIG_IGN)
      sigaddset(&signals_, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

// A variable that is not set is an error here, so that a daemon never starts with a receiver off.
absl::StatusOr<Config> Daemon::ReadConfig() const {
  LoadedConfig loaded = flags_->config.empty() ? LoadedConfig() : LoadConfig(flags_->config);
  const std::vector<std::string>& problems = loaded.errors.empty() ? loaded.unset : loaded.errors;
  if (!problems.empty()) return absl::InvalidArgumentError(absl::StrJoin(problems, "; "));
  if (!flags_->webhook.empty() && !ParseHttpUrl(flags_->webhook)) {
    return Invalid("the webhook is not an http:// or https:// URL");
  }
  AddDefaultWebhook(flags_->webhook, loaded.config);
  return loaded.config;
}

absl::StatusOr<DaemonOptions> Daemon::Prepare(const std::string& logdir) {
  DaemonOptions options;
  SUMMARYD_ASSIGN_OR_RETURN(options.config, ReadConfig());
  if (!flags_->lost_after.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(options.lost_after, ParseDuration(flags_->lost_after));
  }
  if (flags_->tensorboard) {
    SUMMARYD_ASSIGN_OR_RETURN(tensorboard_program_, FindTensorBoard(flags_->program));
  }
  SUMMARYD_ASSIGN_OR_RETURN(options.logdir, PrepareLogdir(logdir));
  return options;
}

absl::Status Daemon::StartTensorBoard(DaemonContext& context, Reads reads) {
  if (!flags_->tensorboard) return absl::OkStatus();
  const auto on_url = [&policies = context.policies,
                       address = context.policies.Address()](const std::string& url) {
    policies.SetTensorBoardUrl(UrlForReaders(url, address));
  };
  SUMMARYD_ASSIGN_OR_RETURN(tensorboard_, TensorBoard::Start({.program = tensorboard_program_,
                                                              .reads = std::move(reads),
                                                              .logdir = context.options.logdir,
                                                              .flags = {},
                                                              .on_url = on_url}));
  return absl::OkStatus();
}

bool Daemon::Wait(RunRegistry& runs, Duration duration) {
  const timespec timeout = absl::ToTimespec(absl::FromChrono(duration));
  const int number = sigtimedwait(&signals_, nullptr, &timeout);
  if (number != SIGHUP || flags_->config.empty()) return number < 0;
  absl::StatusOr<Config> config = ReadConfig();
  if (config.ok()) {
    runs.Reconfigure(*std::move(config));
    spdlog::info("reloaded {}", Printable(flags_->config, 600));
  } else {
    runs.context().board.NoteError("",
                                   "the old config stays in force: " + MessageOf(config.status()));
  }
  return true;
}

bool Daemon::IsToldToStop() const {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1 ||
         (flags_->config.empty() && sigismember(&pending, SIGHUP) == 1);
}

void Daemon::Stop(RunRegistry& runs) {
  spdlog::info("draining");
  const bool drained = runs.Drain(kDrainTimeout);
  tensorboard_.reset();
  if (drained) return;
  // A thread is stuck on the disk and cannot be joined. Jobs will send unsynced records again.
  spdlog::error("gave up draining; jobs will send again what was not synced");
  _exit(1);
}

}  // namespace summaryd::cli
