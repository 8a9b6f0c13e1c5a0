#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <functional>
#include <memory>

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

// Each function below declares one command, which owns its flags and runs as `chosen`.
using Command = std::function<int()>;

CLI::App& AddCommand(CLI::App& parent, const std::string& name, const std::string& about,
                     const std::string& example, Command& chosen, Command run) {
  CLI::App& command = *parent.add_subcommand(name, about);
  command.footer("Example:\n  summaryd " + example);
  command.callback([&chosen, run = std::move(run)] { chosen = run; });
  return command;
}

// May be given more than once, and takes one value each time.
void AddFilter(CLI::App& command, const std::string& flag, std::vector<std::string>& values,
               const std::string& type, const std::string& about) {
  command.add_option(flag, values, about)->type_name(type)->allow_extra_args(false);
}

void AddAddress(CLI::App& command, std::string& address) {
  command
      .add_option("--address", address,
                  std::string("The daemon to ask; default ") + kDefaultAddress)
      ->envname("SUMMARYD_ADDRESS")
      ->type_name("ADDRESS");
}

CLI::Option& AddLogdir(CLI::App& command, std::string& logdir) {
  return *command.add_option("--logdir", logdir, "A run's folder, or one above it")
              ->type_name("DIR");
}

void DeclareServe(CLI::App& app, const char* program, Command& chosen) {
  const auto flags = std::make_shared<ServeFlags>();
  flags->program = program;
  CLI::App& serve = AddCommand(app, "serve", "Receive summaries from jobs that have an address",
                               "serve --logdir logs --config alerts.toml --tensorboard", chosen,
                               [flags] { return Serve(*flags); });
  serve.add_option("--logdir", flags->logdir, "Each run gets a folder here")
      ->required()
      ->type_name("DIR");
  serve.add_option("--listen", flags->listen, "HOST:PORT or unix:PATH; port 0 picks one")
      ->capture_default_str()
      ->type_name("ADDRESS");
  serve.add_option("--config", flags->config, "Alert rules and receivers; SIGHUP reads it again")
      ->envname("SUMMARYD_CONFIG")
      ->type_name("FILE");
  serve.add_option("--webhook", flags->webhook, "Post incidents here as JSON")
      ->envname("SUMMARYD_WEBHOOK")
      ->type_name("URL");
  serve.add_flag("--tensorboard", flags->tensorboard, "Start TensorBoard on the logdir too");
}

void DeclareAlerts(CLI::App& app, Command& chosen) {
  const auto flags = std::make_shared<AlertsFlags>();
  CLI::App& alerts = AddCommand(app, "alerts", "List incidents; needs no running daemon",
                                "alerts --logdir runs --state firing --run 'llm/*'", chosen,
                                [flags] { return Alerts(*flags); });
  AddLogdir(alerts, flags->logdir).required();
  AddFilter(alerts, "--run", flags->runs, "GLOB", "Only these runs");
  AddFilter(alerts, "--tensor", flags->tensors, "GLOB", "Only incidents that list such a tensor");
  AddFilter(alerts, "--reason", flags->reasons, "REASON", "Such as nonfinite, spike or failed");
  AddFilter(alerts, "--state", flags->states, "STATE", "firing, resolved or ended");
  alerts.add_option("--severity", flags->severity, "At least info, warning or critical")
      ->type_name("SEVERITY");
  alerts.add_option("--since", flags->since, "Only those with news this recently, as in 2h")
      ->type_name("DURATION");
  alerts.add_flag("-f,--follow", flags->follow, "Go on, with a line whenever an incident has news");
  alerts.add_flag("--json", flags->json, "Print a JSON array; with --follow, an object a line");

  const auto id = std::make_shared<std::string>();
  CLI::App& explain = AddCommand(
      app, "explain", "Tell one incident's story", "explain 6b1f0a5e --logdir runs", chosen,
      [id, flags] { return Explain(*id, flags->logdir.empty() ? "." : flags->logdir); });
  explain.add_option("id", *id, "The incident's id, or its start")->required();
  AddLogdir(explain, flags->logdir).default_str(".");
}

void DeclareSilence(CLI::App& app, Command& chosen) {
  const auto flags = std::make_shared<SilenceFlags>();
  CLI::App& silence = AddCommand(
      app, "silence", "Mute the notifications that match for a time; without --for, list silences",
      "silence --logdir runs --run 'sweep/*' --for 2h", chosen,
      [flags] { return Silence(*flags); });
  AddLogdir(silence, flags->logdir);
  AddAddress(silence, flags->address);
  silence.add_option("--for", flags->duration, "How long, as in 30m or 2d")->type_name("DURATION");
  AddFilter(silence, "--run", flags->runs, "GLOB", "Only these runs");
  AddFilter(silence, "--tensor", flags->tensors, "GLOB", "Only incidents whose tensors all match");
  AddFilter(silence, "--reason", flags->reasons, "REASON", "Such as nonfinite, spike or failed");
  AddFilter(silence, "--rule", flags->rules, "NAME", "Only this rule's incidents");
  silence.add_option("--incident", flags->incident, "Only this incident")->type_name("ID");
  silence.add_option("--comment", flags->comment, "Why, for whoever lists it");
  silence.add_option("--remove", flags->remove, "End this silence now")->type_name("ID");
}

void DeclareConfig(CLI::App& app, Command& chosen) {
  CLI::App& config = *app.add_subcommand("config", "Check a config file, or try its receivers");
  config.require_subcommand(1)->footer("Example:\n  summaryd config check alerts.toml");
  const auto path = std::make_shared<std::string>();
  const auto receivers = std::make_shared<std::vector<std::string>>();
  AddCommand(config, "check", "Name each mistake in a file, with its line",
             "config check alerts.toml", chosen, [path] { return ConfigCheck(*path); })
      .add_option("file", *path, "The config file")
      ->required();
  CLI::App& test = AddCommand(config, "test", "Send a sample to each receiver, and show its answer",
                              "config test alerts.toml --receiver team", chosen,
                              [path, receivers] { return ConfigTest(*path, *receivers); });
  test.add_option("file", *path, "The config file")->required();
  AddFilter(test, "--receiver", *receivers, "NAME", "Only this one");
}

void DeclareSpoolCommands(CLI::App& app, Command& chosen) {
  const auto text = std::make_shared<std::string>();
  const auto json = std::make_shared<bool>();
  CLI::App& status = AddCommand(
      app, "status", "Show runs, backlog, drops, receivers and the last error",
      "status --address 127.0.0.1:7006", chosen, [text, json] { return Status(*text, *json); });
  AddAddress(status, *text);
  status.add_flag("--json", *json, "Print a JSON object");

  const auto address = std::make_shared<std::string>();
  AddCommand(app, "sync", "Deliver what ended jobs left in this host's spool", "sync", chosen,
             [address] { return Sync(*address); })
      .add_option("--address", *address, "Deliver here, in place of the address that a job had")
      ->type_name("ADDRESS");

  const auto job = std::make_shared<std::string>();
  AddCommand(app, "helper", "", "helper JOB", chosen, [job] { return Helper(*job); })
      .group("")
      ->add_option("job", *job)
      ->required();
}

int Main(int argc, char** argv) {
  CLI::App app("Writes TensorBoard event files for training jobs, and alerts on NaN.", "summaryd");
  app.set_version_flag("--version", "summaryd " SUMMARYD_VERSION);
  app.require_subcommand(0, 1);
  Command chosen;
  DeclareServe(app, argv[0], chosen);
  DeclareAlerts(app, chosen);
  DeclareSilence(app, chosen);
  DeclareConfig(app, chosen);
  DeclareSpoolCommands(app, chosen);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return Fail(Invalid("%s (see --help)", error.what()));
  }
  if (!chosen) {
    std::cerr << app.help();
    return 2;
  }
  PrepareProcess();
  return chosen();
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
