// `summaryd run`.
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "runtime/spool/roster.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/process.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/cli/child.h"
#include "summaryd/cli/commands.h"
#include "summaryd/v1/records.pb.h"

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

bool IsFailure(int status) {
  const int interrupted = 128 + SIGINT;
  return WIFEXITED(status) ? WEXITSTATUS(status) != 0 && WEXITSTATUS(status) != interrupted
                           : WTERMSIG(status) != SIGINT;
}

// Picks the stream whose run gets the command's failure. It is of the last job, and one that ended
// badly if any did.
std::optional<spool::RosterEntry> StreamToBlame(std::vector<spool::RosterEntry> entries) {
  if (entries.empty()) return std::nullopt;
  const auto header_of = [](const spool::RosterEntry& entry) {
    v1::StreamHeader header;
    header.ParseFromString(entry.header);
    return header;
  };
  const uint64_t job =
      header_of(std::ranges::max(entries, {}, &spool::RosterEntry::alive_unix_seconds)).job_id();
  return std::ranges::max(entries, {}, [&](const spool::RosterEntry& entry) {
    const v1::StreamHeader header = header_of(entry);
    v1::Exit exit;
    exit.ParseFromString(entry.exit);
    const bool ended_badly = entry.died || exit.kind() != v1::Exit::KIND_NORMAL;
    return std::tuple(header.job_id() == job, ended_badly, header.subrun().empty(),
                      header.rank() == 0, entry.alive_unix_seconds);
  });
}

void Join(const std::string& header_bytes, Destination& destination) {
  v1::StreamHeader given;
  given.ParseFromString(header_bytes);
  StreamHeader& header = destination.header;
  header.job_id = given.job_id();
  header.attempt_id = given.attempt_id();
  header.started_unix_seconds = given.started_unix_seconds();
  header.run = given.run();
  header.explicit_run = given.explicit_run();
  header.rank = given.rank();
  header.log_dir = given.log_dir();
  header.address = given.address();
  header.credentials = given.credentials();
  header.webhook = given.webhook();
  header.config = given.config();
  destination.joins_job = true;
}

absl::Status ReportFailure(const std::vector<std::string>& command, int status,
                           const std::string& program,
                           const std::optional<spool::RosterEntry>& stream) {
  WriterOptions options;
  options.program = program;
  SUMMARYD_ASSIGN_OR_RETURN(Destination destination, ResolveDestination(options));
  if (stream) Join(stream->header, destination);
  const std::string how = WIFEXITED(status) ? absl::StrCat("exit status ", WEXITSTATUS(status))
                                            : absl::StrCat("signal ", WTERMSIG(status), " (",
                                                           strsignal(WTERMSIG(status)), ")");
  // Later arguments may hold secrets, and this goes to receivers.
  const std::string name = absl::StrJoin(
      command.begin(),
      command.begin() + (command.size() > 1 && !command[1].starts_with('-') ? 2 : 1), " ");
  Process& process = Process::Get();
  {
    const WritersLock lock;
    SUMMARYD_ASSIGN_OR_RETURN(std::shared_ptr<OpenStream> opened, process.StartStream(destination));
    opened->writer->control().last_step = stream ? stream->last_step : 0;
    process.CloseStream(std::move(opened), destination, EncodeFailure(how, name, ""));
  }
  process.Finish(NeverInterrupted);
  return absl::OkStatus();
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
  const absl::StatusOr<int> status = RunInForeground(command);
  unsetenv(spool::kRosterVariable);
  const std::vector<spool::RosterEntry> streams = spool::ReadRoster(roster);
  const bool found_nothing = !roster.empty() && !fs::exists(FoundFile(roster), ignored);
  fs::remove_all(roster, ignored);
  if (!status.ok()) return Fail(status.status());
  if (flags.watch && found_nothing) {
    Tell(
        "warning: --watch found nothing to watch: no PyTorch optimizer made a step, and no Keras "
        "model was fitted. For JAX there is summaryd.jax.watch(train_step)");
  } else if (flags.ops && found_nothing) {
    Tell("warning: --ops checked nothing: the command ran no op of PyTorch or of eager TensorFlow");
  }
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  if (IsFailure(*status)) {
    const absl::Status reported = ReportFailure(command, *status, program, StreamToBlame(streams));
    if (!reported.ok())
      Tell("warning: the command's failure was not reported: " + MessageOf(reported));
  }
  ExitLike(*status);
}

}  // namespace summaryd::cli
