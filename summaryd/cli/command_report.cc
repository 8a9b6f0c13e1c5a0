#include "summaryd/cli/command_report.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "runtime/base/cgroup.h"
#include "runtime/base/command_line.h"
#include "runtime/base/secrets.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/process.h"
#include "summaryd/shipper/exit_record.h"

namespace summaryd::cli {
namespace {

// What a process did longer than this before the command's end did not cause that end.
constexpr std::chrono::seconds kLongestTeardown(60);

bool IsRecent(const v1::Record& end) {
  return UnixSeconds() <
         end.wall_time_unix_seconds() + static_cast<double>(kLongestTeardown.count());
}

// Returns the signal that ended the command, or that a shell's status such as 143 stands for.
int SignalOf(int status) {
  return WIFEXITED(status) ? std::max(WEXITSTATUS(status) - 128, 0) : WTERMSIG(status);
}

void JoinJobOf(const v1::StreamHeader& given, Destination& destination) {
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
  if (!given.scheduler_job().empty()) header.scheduler_job = given.scheduler_job();
  destination.joins_job = true;
}

}  // namespace

CommandReport::CommandReport(std::vector<std::string> command, std::string program)
    : command_(std::move(command)),
      program_(std::move(program)),
      oom_kills_at_start_(ReadOomKills(FindOomKillFile()).value_or(0)) {}

void CommandReport::ReadRoster(const std::string& folder) {
  for (spool::RosterEntry& entry : spool::ReadRoster(folder)) {
    Stream& stream = streams_.emplace_back();
    stream.header.ParseFromString(entry.header);
    stream.end = PeekAtExit(stream.header, entry.control());
    stream.has_succeeded = spool::HasSucceeded(folder, stream.header.pid());
    stream.entry = std::move(entry);
  }
  std::ranges::sort(streams_, {},
                    [](const Stream& one) { return one.end.wall_time_unix_seconds(); });
  // The package's sitecustomize writes these files.
  constexpr std::string_view kPrefix = "exception-";
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    if (!name.starts_with(kPrefix)) continue;
    const std::string path = absl::StrCat(folder, "/", name);
    std::error_code ignored;
    const auto time = std::filesystem::last_write_time(path, ignored);
    std::vector<std::string> words = ReadWords(path);
    if (words.size() < 3 || time < std::filesystem::file_time_type::clock::now() - kLongestTeardown)
      continue;
    // The script's arguments and variables follow the type, the message and the source.
    std::vector<std::string> arguments(words.begin() + 3, words.end());
    arguments.insert(arguments.end(), command_.begin(), command_.end());
    exceptions_.push_back(
        {.pid = static_cast<uint32_t>(ParseUnsigned(name.substr(kPrefix.size())).value_or(0)),
         .time = time,
         .type = words[0],
         .message = MaskArguments(words[1], arguments),
         .source = words[2]});
  }
  std::ranges::sort(exceptions_, {}, &Exception::time);
}

// Picks the stream whose run gets the command's end. It is of the last job, and one that ended
// badly if any did.
const CommandReport::Stream* CommandReport::StreamToBlame() const {
  if (streams_.empty()) return nullptr;
  return &*std::ranges::max_element(streams_, {}, [&](const Stream& stream) {
    const v1::StreamHeader& header = stream.header;
    const v1::Exit& exit = stream.end.exit();
    return std::tuple(
        header.job_id() == streams_.back().header.job_id(), exit.kind() == v1::Exit::KIND_FAILED,
        exit.kind() != v1::Exit::KIND_NORMAL && !exit.follows_peer(), exit.notice_signal() != 0,
        header.subrun().empty(), header.rank() == 0, stream.end.wall_time_unix_seconds());
  });
}

// A launcher ends its other ranks with SIGTERM when one has failed, and may pass their status on.
bool CommandReport::IsLaunchersAnswerToFailure(const CommandEnd& end) const {
  return WIFEXITED(end.status) && SignalOf(end.status) == SIGTERM && end.notice_signal == 0 &&
         !exceptions_.empty() && exceptions_.front().type != "SignalException";
}

const CommandReport::Exception* CommandReport::ExceptionToBlame(const CommandEnd& end) const {
  if (IsLaunchersAnswerToFailure(end)) return &exceptions_.front();
  if (exceptions_.empty() || !WIFEXITED(end.status) || WEXITSTATUS(end.status) != 1) return nullptr;
  // torchrun only repeats that a rank has failed. Its other ranks fail after the guilty one.
  const Exception& last = exceptions_.back();
  if (last.type == "ChildFailedError") return &exceptions_.front();
  const bool repeats_child = last.type == "CalledProcessError" && exceptions_.size() > 1;
  return repeats_child ? &exceptions_[exceptions_.size() - 2] : &last;
}

// Whether a notice that the stream's process got was meant for the whole command. A launcher also
// sends SIGTERM to its ranks when one of them has failed.
bool CommandReport::SharesNoticeOf(const Stream& stream, const CommandEnd& end) const {
  if (std::cmp_equal(stream.header.pid(), end.pid)) return true;
  if (end.status == 0 || !IsRecent(stream.end)) return false;
  if (!exceptions_.empty() && exceptions_.back().type == "SignalException") return true;
  return !stream.header.has_ranks() && std::ranges::all_of(exceptions_, [&](const Exception& one) {
    return one.pid == stream.header.pid();
  });
}

uint32_t CommandReport::NoticeBehind(const CommandEnd& end, const Stream* stream) const {
  using spool::Ending;
  if (IsLaunchersAnswerToFailure(end)) return 0;
  const int signal = SignalOf(end.status);
  const bool is_own_status =
      WIFEXITED(end.status) && signal != SIGTERM && signal != end.notice_signal;
  if (spool::IsNoticeSignal(signal) && !is_own_status) return signal;
  Ending ending = end.status == 0 ? Ending::kSuccess : Ending::kOtherStatus;
  if (WIFSIGNALED(end.status) || ExceptionToBlame(end) != nullptr) ending = Ending::kError;
  if (signal == SIGKILL) ending = Ending::kKill;
  uint64_t steps = 0;
  for (const Stream& one : streams_)
    steps = std::max(steps, one.entry.control().steps_since_notice.load());
  spool::Notice own{};
  own.signal = end.notice_signal;
  own.unix_seconds = end.notice_unix_seconds;
  if (spool::WasPreempted(own, steps, ending, UnixSeconds())) return own.signal;
  if (stream == nullptr || !SharesNoticeOf(*stream, end)) return 0;
  const spool::StreamControl& control = stream->entry.control();
  // A process that closed its stream knew best how it was ending.
  if (control.closed == 1 && stream->end.exit().notice_signal() != 0 && IsRecent(stream->end))
    return stream->end.exit().notice_signal();
  return spool::WasPreempted(control.notice, steps, ending, UnixSeconds())
             ? control.notice.signal.load()
             : 0;
}

std::string CommandReport::FailureOf(const CommandEnd& end) const {
  if (const Exception* exception = ExceptionToBlame(end))
    return EncodeFailure(exception->type, exception->message, exception->source);
  const int status = end.status;
  const std::string how = WIFEXITED(status) ? absl::StrCat("exit status ", WEXITSTATUS(status))
                                            : absl::StrCat("signal ", WTERMSIG(status), " (",
                                                           strsignal(WTERMSIG(status)), ")");
  return EncodeFailure(how, NameOfCommand(command_), "");
}

absl::Status CommandReport::SendExit(const Stream* stream, const std::string& exit) const {
  WriterOptions options;
  options.program = program_;
  SUMMARYD_ASSIGN_OR_RETURN(Destination destination, ResolveDestination(options));
  if (stream != nullptr) JoinJobOf(stream->header, destination);
  // A writer's Shipper has kept count of the kills that the job outlived.
  uint64_t outlived = oom_kills_at_start_;
  if (stream != nullptr && stream->entry.control().oom_kills.file.Load() == FindOomKillFile())
    outlived = stream->entry.control().oom_kills.outlived;
  Process& process = Process::Get();
  const WritersLock lock;
  return process.SendExit(destination, stream != nullptr ? stream->end.step() : 0, exit,
                          [&](spool::StreamControl& control) {
                            control.oom_kills.outlived = control.oom_kills.last_read = outlived;
                          });
}

absl::Status CommandReport::SendFinishes(const CommandEnd& end) const {
  std::map<std::tuple<uint64_t, std::string, std::string, std::string>, const Stream*> last_of_run;
  for (const Stream& stream : streams_) {
    const v1::StreamHeader& header = stream.header;
    if (header.rank() != 0 || !header.subrun().empty()) continue;
    last_of_run[{header.job_id(), header.address(), header.run(), header.log_dir()}] = &stream;
  }
  absl::Status status;
  for (const auto& [run, stream] : last_of_run) {
    const bool has_succeeded =
        stream->has_succeeded || std::cmp_equal(stream->header.pid(), end.pid);
    if (has_succeeded && stream->end.exit().awaits_status() &&
        stream->entry.control().status_is_unwanted == 0)
      status.Update(SendExit(stream, ""));
  }
  return status;
}

absl::Status CommandReport::Send(const CommandEnd& end) {
  if (SignalOf(end.status) == SIGINT) return absl::OkStatus();
  const Stream* stream = StreamToBlame();
  const bool is_told = stream != nullptr && stream->end.exit().kind() == v1::Exit::KIND_FAILED &&
                       IsRecent(stream->end);
  absl::Status status;
  if (const uint32_t notice = NoticeBehind(end, stream); notice != 0) {
    status = SendExit(stream, EncodePreemption(notice));
  } else if (end.status == 0) {
    status = SendFinishes(end);
  } else if (!is_told) {
    status = SendExit(stream, FailureOf(end));
  }
  Process::Get().Finish(NeverInterrupted);
  return status;
}

}  // namespace summaryd::cli
