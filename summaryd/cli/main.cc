#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "runtime/shipper/transport.h"
#include "summaryd/cli/commands.h"

namespace summaryd::cli {
namespace {

void PrepareProcess() {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("summaryd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  SilenceLibraryLogs();
  RaiseFileLimit();
  // Both come back as errors from the write that caused them.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
}

int Main(int argc, char** argv) {
  CLI::App app("Writes TensorBoard event files for training jobs, and alerts on NaN.", "summaryd");
  app.set_version_flag("--version", "summaryd " SUMMARYD_VERSION);
  app.require_subcommand(0, 1);

  ServeFlags serve_flags;
  serve_flags.program = argv[0];
  CLI::App* serve = app.add_subcommand("serve", "Receive summaries from jobs that have an address");
  serve->add_option("--logdir", serve_flags.logdir, "Each run gets a folder here")
      ->required()
      ->type_name("DIR");
  serve->add_option("--listen", serve_flags.listen, "HOST:PORT or unix:PATH; port 0 picks one")
      ->capture_default_str()
      ->type_name("ADDRESS");
  serve->add_option("--webhook", serve_flags.webhook, "Post incidents here as JSON")
      ->envname("SUMMARYD_WEBHOOK")
      ->type_name("URL");
  serve->add_flag("--tensorboard", serve_flags.tensorboard, "Start TensorBoard on the logdir too");

  std::string logdir;
  bool json = false;
  CLI::App* alerts = app.add_subcommand("alerts", "List incidents; needs no running daemon");
  alerts->add_option("--logdir", logdir, "A run's folder, or one above it")
      ->required()
      ->type_name("DIR");
  alerts->add_flag("--json", json, "Print a JSON array");

  std::string address;
  CLI::App* status = app.add_subcommand("status", "Show runs, backlog, drops and the last error");
  status
      ->add_option("--address", address,
                   std::string("The daemon to ask; default ") + kDefaultAddress)
      ->envname("SUMMARYD_ADDRESS")
      ->type_name("ADDRESS");
  status->add_flag("--json", json, "Print a JSON object");

  CLI::App* sync = app.add_subcommand("sync", "Deliver what ended jobs left in this host's spool");
  sync->add_option("--address", address, "Deliver here, in place of the address that a job had")
      ->type_name("ADDRESS");

  std::string job_path;
  CLI::App* helper = app.add_subcommand("helper")->group("");
  helper->add_option("job", job_path)->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return Fail(Invalid("%s (see --help)", error.what()));
  }
  PrepareProcess();
  if (*serve) return Serve(serve_flags);
  if (*alerts) return Alerts(logdir, json);
  if (*status) return Status(address, json);
  if (*sync) return Sync(address);
  if (*helper) return Helper(job_path);
  std::cerr << app.help();
  return 2;
}

}  // namespace
}  // namespace summaryd::cli

int main(int argc, char** argv) {
  try {
    return summaryd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    return summaryd::cli::Fail(absl::InternalError(error.what()));
  }
}
