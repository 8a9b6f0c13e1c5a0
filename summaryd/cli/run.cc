// `summaryd run`.
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "runtime/spool/roster.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/process.h"
#include "summaryd/cli/child.h"
#include "summaryd/cli/commands.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd::cli {
namespace {

namespace fs = std::filesystem;

// Has each Python that the command starts load the package's sitecustomize.
void RedirectWriters(const fs::path& program) {
  const fs::path boot = program.parent_path().parent_path() / "_run" / "boot";
  std::error_code ignored;
  if (!fs::exists(boot / "sitecustomize.py", ignored)) {
    Tell(
        "warning: this summaryd came without its Python package, so only its own writers are seen");
    return;
  }
  const std::optional<std::string> path = GetEnv("PYTHONPATH");
  setenv("PYTHONPATH", (boot.string() + (path ? ":" + *path : "")).c_str(), 1);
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
    return std::tuple(header.job_id() == job, entry.ended_badly, header.subrun().empty(),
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

int RunCommand(const std::vector<std::string>& command) {
  if (command.empty())
    return Fail(Invalid("give a command, as in `summaryd run -- python train.py`"));
  std::error_code ignored;
  const fs::path program = fs::read_symlink("/proc/self/exe", ignored);
  RedirectWriters(program);
  const std::string roster = MakeRoster();
  setenv(spool::kRosterVariable, roster.c_str(), 1);
  const absl::StatusOr<int> status = RunInForeground(command);
  unsetenv(spool::kRosterVariable);
  const std::vector<spool::RosterEntry> streams = spool::ReadRoster(roster);
  fs::remove_all(roster, ignored);
  if (!status.ok()) return Fail(status.status());
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  if (IsFailure(*status)) {
    const absl::Status reported = ReportFailure(command, *status, program, StreamToBlame(streams));
    if (!reported.ok())
      Tell("warning: the command's failure was not reported: " + MessageOf(reported));
  }
  ExitLike(*status);
}

}  // namespace summaryd::cli
