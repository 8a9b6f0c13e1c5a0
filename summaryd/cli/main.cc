#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <functional>
#include <memory>
#include <span>

#include "runtime/base/terminal.h"
#include "runtime/base/text.h"
#include "summaryd/cli/commands.h"
#include "summaryd/shipper/transport.h"

namespace summaryd::cli {
namespace {

// Writes the log to stderr, where an alert looks as it does on a trainer's.
class StderrSink final : public spdlog::sinks::base_sink<std::mutex> {
 protected:
  void sink_it_(const spdlog::details::log_msg& entry) override {
    // Each pattern ends with the message and a newline, so what comes before them is the prefix.
    spdlog::memory_buf_t line;
    formatter_->format(entry, line);
    const std::string text = ForStderr({line.data(), line.size() - entry.payload.size() - 1},
                                       {entry.payload.data(), entry.payload.size()});
    // If stderr fails, there is nowhere to report that.
    static_cast<void>(std::fwrite(text.data(), 1, text.size(), stderr));
  }
  void flush_() override {}
};

void PrepareProcess() {
  spdlog::set_default_logger(spdlog::create<StderrSink>("summaryd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  SilenceLibraryLogs();
  RaiseFileLimit();
  // With these signals ignored, the write that caused them returns an error.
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

CLI::Option& AddDaemonToRead(CLI::App& command, std::string& address) {
  return *command
              .add_option(
                  "--address", address,
                  "A daemon to ask; default that of SUMMARYD_ADDRESS or SUMMARYD_CREDENTIALS")
              ->type_name("ADDRESS");
}

CLI::Option& AddLogdir(CLI::App& command, std::string& logdir) {
  return *command.add_option("--logdir", logdir, "A run's folder, or one above it")
              ->type_name("DIR");
}

void AddDaemonFlags(CLI::App& command, DaemonFlags& flags) {
  command.add_option("--config", flags.config, "Alert rules and receivers; SIGHUP reads it again")
      ->envname("SUMMARYD_CONFIG")
      ->type_name("FILE");
  command.add_option("--webhook", flags.webhook, "Post incidents here as JSON")
      ->envname("SUMMARYD_WEBHOOK")
      ->type_name("URL");
  command.add_flag("--tensorboard", flags.tensorboard,
                   "Start TensorBoard on the logdir too, and print its URL");
  command
      .add_option("--lost-after", flags.lost_after,
                  "How long a host may be away before it is lost; default 2m")
      ->type_name("DURATION");
}

void AddKeys(CLI::App& command, std::string& keys) {
  command.add_option("--keys", keys, "The certificate and the tokens; default ~/.config/summaryd")
      ->envname("SUMMARYD_KEYS")
      ->type_name("DIR");
}

void DeclareServe(CLI::App& app, const char* program, Command& chosen) {
  const auto flags = std::make_shared<ServeFlags>();
  flags->daemon.program = program;
  CLI::App& serve =
      AddCommand(app, "serve", "Receive summaries from jobs that set SUMMARYD_ADDRESS",
                 "serve --logdir logs --config alerts.toml --tensorboard", chosen,
                 [flags] { return Serve(*flags); });
  serve.add_option("--logdir", flags->daemon.logdir, "Each run gets a folder here")
      ->required()
      ->type_name("DIR");
  serve
      .add_option("--listen", flags->listen,
                  "HOST:PORT or unix:PATH. Beyond loopback, jobs need TLS and a token")
      ->capture_default_str()
      ->type_name("ADDRESS");
  AddDaemonFlags(serve, flags->daemon);
  AddKeys(serve, flags->keys);
  CLI::Option* tls = serve.add_flag(
      "--tls", flags->tls,
      "Ask for TLS and a token on loopback too: for other users, tunnels, proxies and containers");
  serve
      .add_flag("--insecure", flags->insecure,
                "Let anyone who can reach it write runs, with no TLS or token")
      ->excludes(tls);
  CLI::Option* metrics =
      serve
          .add_option("--metrics", flags->metrics, "Offer Prometheus metrics there, under /metrics")
          ->type_name("HOST:PORT");
  serve
      .add_flag("--insecure-metrics", flags->insecure_metrics,
                "Allow that beyond loopback, with no TLS or token")
      ->needs(metrics);
}

void DeclareToken(CLI::App& app, Command& chosen) {
  const auto flags = std::make_shared<TokenFlags>();
  CLI::App& token = AddCommand(
      app, "token", "Make the credentials file for a job on another host; list or revoke tokens",
      "token --address workstation:7006 --prefix team-a --output job.json", chosen,
      [flags] { return ManageTokens(*flags); });
  token
      .add_option("--address", flags->address,
                  "Where jobs reach the daemon; default this host, port 7006")
      ->type_name("HOST[:PORT]");
  token
      .add_option("-o,--output", flags->output,
                  "The file to make, or - for stdout; default summaryd-ID.json")
      ->type_name("FILE");
  token.add_option("--name", flags->name, "What it is for, for --list and --revoke");
  CLI::Option* prefix =
      token.add_option("--prefix", flags->prefix, "It applies only to this run and those below it")
          ->type_name("RUN");
  CLI::Option* read =
      token.add_flag("--read", flags->read, "It may read runs and incidents, and not write");
  token
      .add_flag("--admin", flags->admin, "It may write, read, ask for the status, and set silences")
      ->excludes(prefix, read);
  CLI::Option* cert =
      token.add_option("--cert", flags->cert, "Your own certificate, with its chain")
          ->type_name("FILE");
  cert->needs(token.add_option("--key", flags->key, "Its key")->type_name("FILE")->needs(cert));
  token.add_option("--ca", flags->ca, "Its issuer, unless the jobs' systems trust that")
      ->type_name("FILE")
      ->needs(cert);
  CLI::Option* list = token.add_flag("--list", flags->list, "List the tokens");
  token.add_option("--revoke", flags->revoke, "Revoke the token with this id or name")
      ->type_name("ID")
      ->excludes(list)
      ->check([](const std::string& id) { return id.empty() ? "it is empty" : ""; });
  AddKeys(token, flags->keys);
}

// Declares the commands for jobs that were not written for summaryd.
void DeclareOtherWriters(CLI::App& app, const char* program, Command& chosen) {
  const auto flags = std::make_shared<AttachFlags>();
  flags->daemon.program = program;
  const auto add_source = [&](CLI::App& command) {
    command.add_option("source", flags->source, "A folder, or [user@]host:folder")->required();
    command.add_option("--ssh", flags->ssh, "How to reach the host, as in 'ssh -p 2222'")
        ->type_name("COMMAND");
  };
  CLI::App& attach =
      AddCommand(app, "attach", "Follow the event files of a running job, and alert on them",
                 "attach me@gpu-box:runs --logdir logs --tensorboard", chosen,
                 [flags] { return AttachTo(*flags); });
  add_source(attach);
  attach.add_option("--logdir", flags->daemon.logdir, "Also mirror the runs here, for TensorBoard")
      ->type_name("DIR");
  AddDaemonFlags(attach, flags->daemon);
  attach
      .add_option("--alive-for", flags->alive_for, "A job whose file is idle for longer has ended")
      ->capture_default_str()
      ->type_name("DURATION");

  const auto json = std::make_shared<bool>();
  CLI::App& check = AddCommand(
      app, "check",
      "Give each tag's first non-finite step; exit 0 if none, 1 if any, 2 on an error",
      "check runs", chosen, [flags, json] { return Check(flags->source, flags->ssh, *json); });
  add_source(check);
  check.add_flag("--json", *json, "Print a JSON object");
}

CLI::App& DeclareRun(CLI::App& app, const std::shared_ptr<RunFlags>& flags, Command& chosen) {
  CLI::App& run = AddCommand(
      app, "run",
      "Run the command after -- with summaryd behind its TensorBoard writers; alert if it fails",
      "run --watch -- python train.py", chosen, [flags] { return RunCommand(*flags); });
  CLI::Option* watch =
      run.add_flag("--watch", flags->watch, "Watch each model that an optimizer trains");
  run.add_flag("--ops", flags->ops, "Check every op as it runs, which is slow; needs no model");
  run.add_option("--on-nonfinite", flags->on_nonfinite,
                 "What to do about a bad update; default alert")
      ->check(CLI::IsMember({"alert", "skip", "raise"}))
      ->needs(watch);
  run.add_flag("--skip-spikes", flags->skip_spikes,
               "Drop the update of a step whose loss or gradients spike")
      ->needs(watch);
  run.add_flag("--no-replay", flags->no_replay, "Do not run a bad step again to name its op")
      ->needs(watch);
  run.add_option("--layers-every", flags->layers_every, "The steps between checks of the layers")
      ->check(CLI::Range(1, INT_MAX).description(""))
      ->needs(watch);
  run.add_option("--log-every", flags->log_every,
                 "The steps between histograms, or 0 for no histograms and no curves; default 100")
      ->check(CLI::Range(0, INT_MAX).description(""))
      ->needs(watch);
  run.add_option("--evidence-mb", flags->evidence_mb, "The cap on a saved batch; default 64")
      ->check(CLI::Range(0, INT_MAX).description(""))
      ->needs(watch);
  return run;
}

// All that follows the flags of `run` is the user's command, which the parser must not see. Returns
// the number of arguments before it.
int TakeCommand(const CLI::App& run, std::span<char*> arguments, RunFlags& flags) {
  size_t own = 2;
  while (own < arguments.size() && arguments[own][0] == '-' &&
         arguments[own] != std::string_view("--")) {
    const CLI::Option* option = run.get_option_no_throw(arguments[own]);
    own += option != nullptr && option->get_items_expected_max() > 0 ? 2 : 1;
  }
  own = std::min(own, arguments.size());
  const bool has_dashes = own < arguments.size() && arguments[own] == std::string_view("--");
  flags.command.assign(arguments.begin() + static_cast<int>(own) + (has_dashes ? 1 : 0),
                       arguments.end());
  return static_cast<int>(own);
}

void DeclareAlerts(CLI::App& app, Command& chosen) {
  const auto flags = std::make_shared<AlertsFlags>();
  CLI::App& alerts = AddCommand(app, "alerts", "List the incidents of a folder, or of a daemon",
                                "alerts runs --state firing --run 'llm/*'", chosen,
                                [flags] { return Alerts(*flags); });
  CLI::Option& address = AddDaemonToRead(alerts, flags->address);
  alerts.add_option("folder", flags->logdir, "The same as --logdir")
      ->type_name("DIR")
      ->excludes(&address, AddLogdir(alerts, flags->logdir).excludes(&address));
  AddFilter(alerts, "--run", flags->runs, "GLOB", "Only these runs");
  AddFilter(alerts, "--tensor", flags->tensors, "GLOB", "Only incidents that list such a tensor");
  AddFilter(alerts, "--reason", flags->reasons, "REASON", "Such as nonfinite, spike or failed");
  AddFilter(alerts, "--state", flags->states, "STATE", "firing, resolved or ended");
  alerts.add_option("--severity", flags->severity, "At least info, warning or critical")
      ->type_name("SEVERITY");
  alerts.add_option("--since", flags->since, "Only those with news this recently, as in 2h")
      ->type_name("DURATION");
  alerts.add_flag("--all", flags->all, "List info incidents too, which the table only counts");
  alerts.add_flag("-f,--follow", flags->follow, "Go on, with a line whenever an incident has news");
  alerts.add_flag("--json", flags->json, "Print a JSON array; with --follow, an object a line");

  const auto id = std::make_shared<std::string>();
  CLI::App& explain =
      AddCommand(app, "explain", "Tell one incident's story", "explain 6b1f0a5e --logdir runs",
                 chosen, [id, flags] { return Explain(*id, flags->logdir, flags->address); });
  explain.add_option("id", *id,
                     "The incident's id, or its start; default the latest critical or warning one");
  explain.add_option("folder", flags->logdir, "The same as --logdir")
      ->type_name("DIR")
      ->excludes(AddLogdir(explain, flags->logdir).default_str("."));
  AddDaemonToRead(explain, flags->address);
}

void DeclareTensorBoard(CLI::App& app, const char* program, Command& chosen) {
  const auto flags = std::make_shared<TensorBoardFlags>();
  flags->program = program;
  CLI::App& board = AddCommand(
      app, "tensorboard",
      "Open TensorBoard on a folder or a daemon, with no NaN or spike sampled away. It takes the "
      "folder first, and then any of TensorBoard's own flags",
      "tensorboard runs --port 6010", chosen, [flags, &app] {
        flags->others = app.get_subcommand("tensorboard")->remaining();
        return ShowTensorBoard(*flags);
      });
  board.allow_extras();
  AddLogdir(board, flags->logdir).excludes(&AddDaemonToRead(board, flags->address));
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
  const auto use_environment = std::make_shared<bool>();
  CLI::App& sync =
      AddCommand(app, "sync", "Deliver what ended jobs left in this host's spool", "sync", chosen,
                 [address, use_environment] { return Sync(*address, *use_environment); });
  sync.add_option("--address", *address, "Deliver here, in place of the address that a job had")
      ->type_name("ADDRESS");
  sync.add_flag("--use-environment", *use_environment,
                "If a job's receiver settings were not saved, take its variables from this shell");

  const auto job = std::make_shared<std::string>();
  AddCommand(app, "helper", "", "helper JOB", chosen, [job] { return Helper(*job); })
      .group("")
      ->add_option("job", *job)
      ->required();
  AddCommand(app, "view", "", "view DIR", chosen, [job] { return View(*job); })
      .group("")
      ->add_option("logdir", *job)
      ->required();
}

int ShowHelp(CLI::App& app, const std::vector<std::string>& words) {
  app.clear();  // Forget what was parsed, or the help would be that of `help`.
  const CLI::App* command = &app;
  std::string parents;
  for (const std::string& word : words) {
    const auto found =
        command->get_subcommands([&](const CLI::App* one) { return one->get_name() == word; });
    if (found.empty())
      return Fail(Invalid("there is no command %s; `summaryd help` lists them", Quoted(word)));
    parents += (parents.empty() ? "" : " ") + command->get_name();
    command = found[0];
  }
  std::cout << command->help(parents);
  return 0;
}

int Main(int argc, char** argv) {
  CLI::App app("Writes TensorBoard event files for training jobs, and alerts on NaN.", "summaryd");
  app.set_version_flag("--version", "summaryd " SUMMARYD_VERSION);
  app.footer(
      "Example:\n  summaryd run --watch -- python train.py\n  summaryd alerts runs\n\n"
      "`summaryd help COMMAND` describes one command.");
  app.require_subcommand(0, 1);
  Command chosen;
  DeclareServe(app, argv[0], chosen);
  DeclareToken(app, chosen);
  DeclareOtherWriters(app, argv[0], chosen);
  const auto run_flags = std::make_shared<RunFlags>();
  const CLI::App& run = DeclareRun(app, run_flags, chosen);
  DeclareTensorBoard(app, argv[0], chosen);
  DeclareAlerts(app, chosen);
  DeclareSilence(app, chosen);
  DeclareConfig(app, chosen);
  DeclareSpoolCommands(app, chosen);
  const auto topic = std::make_shared<std::vector<std::string>>();
  AddCommand(app, "help", "Describe all commands, or one", "help config check", chosen,
             [&app, topic] { return ShowHelp(app, *topic); })
      .add_option("command", *topic, "The command");
  if (argc > 1 && argv[1] == run.get_name())
    argc = TakeCommand(run, {argv, argv + argc}, *run_flags);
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
  if (!run.parsed()) PrepareProcess();  // The user's command would inherit its settings.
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
