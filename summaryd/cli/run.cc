// `summaryd run`.
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/time/clock.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "runtime/spool/roster.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/cli/child.h"
#include "summaryd/cli/command_report.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/computing.h"

namespace summaryd::cli {
namespace {

namespace fs = std::filesystem;

// Has each Python that the command starts load the package's sitecustomize.
bool RedirectWriters(const fs::path& program) {
  const fs::path boot = program.parent_path().parent_path() / "_run" / "boot";
  std::error_code ignored;
  if (!fs::exists(boot / "sitecustomize.py", ignored)) return false;
  const std::optional<std::string> path = GetEnv("PYTHONPATH");
  setenv("PYTHONPATH", (boot.string() + (path ? ":" + *path : "")).c_str(), 1);
  return true;
}

// Any process of the command that finds something to watch makes this file.
std::string FoundFile(const std::string& roster) { return roster + "/.found"; }

void WarnOfNothingToWatch(const std::string& when) {
  Tell("warning: --watch found nothing to watch" + when +
       ". It watches PyTorch's training and inference, Keras's fit, and jitted JAX functions that "
       "take a gradient");
}

// For summaryd._run.settings. `options` are the keyword arguments of summaryd.watch.
std::string WatchSettings(const RunFlags& flags, const std::string& roster) {
  Json options = Json::object();
  if (flags.ops) options["ops"] = true;
  if (flags.skip_spikes) options["skip_spikes"] = true;
  if (flags.no_replay) options["replay"] = false;
  if (flags.on_nonfinite) options["on_nonfinite"] = *flags.on_nonfinite;
  if (flags.layers_every) options["layers_every"] = *flags.layers_every;
  if (flags.log_every) options["log_every"] = *flags.log_every;
  if (flags.evidence_mb) options["evidence_mb"] = *flags.evidence_mb;
  // The processes that find no writer in the script share one folder.
  const std::string folder =
      absl::FormatTime("runs/%b%d_%H-%M-%S_", absl::Now(), absl::LocalTimeZone());
  return Dump({{"watch", flags.watch},
               {"options", options},
               {"folder_prefix", folder},
               {"found_file", roster.empty() ? "" : FoundFile(roster)}});
}

// Empty if no spool can be used, which the command's writers will report.
std::string MakeRoster() {
  for (const std::string& root : spool::CandidateRoots()) {
    if (!spool::PrepareRoot(root).ok()) continue;
    // Remove the rosters of commands that were killed along with their `run`.
    for (const std::string& name : ListDirectory(root).value_or(std::vector<std::string>())) {
      std::error_code error;
      const fs::path old = fs::path(root) / name;
      if (name.starts_with("roster-") &&
          fs::file_time_type::clock::now() - fs::last_write_time(old, error) >
              std::chrono::days(90))
        fs::remove_all(old, error);
    }
    std::string path = root + "/roster-XXXXXX";
    if (mkdtemp(path.data()) != nullptr) return path;
  }
  return "";
}

}  // namespace

int RunCommand(const RunFlags& flags) {
  const std::vector<std::string>& command = flags.command;
  if (command.empty())
    return Fail(Invalid("give a command, as in `summaryd run -- python train.py`"));
  std::error_code ignored;
  const fs::path program = fs::read_symlink("/proc/self/exe", ignored);
  const bool has_package = RedirectWriters(program);
  if (!has_package && (flags.watch || flags.ops))
    return Fail(Invalid("--watch and --ops need the summaryd that comes with the Python package"));
  if (!has_package)
    Tell(
        "warning: this summaryd came without its Python package, so only its own writers are seen");
  const std::string roster = MakeRoster();
  if (flags.watch || flags.ops) setenv("_SUMMARYD_WATCH", WatchSettings(flags, roster).c_str(), 1);
  setenv(spool::kRosterVariable, roster.c_str(), 1);
  CommandReport report(command, program);
  const auto has_found_nothing = [&] {
    return !roster.empty() && !fs::exists(FoundFile(roster), ignored);
  };
  bool has_warned = false;
  ComputingTimer timer;
  const absl::StatusOr<CommandEnd> end = RunInForeground(command, [&](pid_t pid) {
    if (!flags.watch || !has_found_nothing()) return false;
    has_warned = timer.HasComputedLong(pid);
    if (has_warned) WarnOfNothingToWatch(" so far");
    return !has_warned;
  });
  unsetenv(spool::kRosterVariable);
  report.ReadRoster(roster);
  const bool found_nothing = has_found_nothing() && !has_warned;
  fs::remove_all(roster, ignored);
  if (!end.ok()) return Fail(end.status());
  if (flags.watch && found_nothing) {
    WarnOfNothingToWatch("");
  } else if (flags.ops && found_nothing) {
    Tell("warning: --ops checked nothing: the command ran no op of PyTorch or of eager TensorFlow");
  }
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  if (const absl::Status sent = report.Send(*end); !sent.ok())
    Tell("warning: the command's end was not reported: " + MessageOf(sent));
  ExitLike(end->status);
}

}  // namespace summaryd::cli
