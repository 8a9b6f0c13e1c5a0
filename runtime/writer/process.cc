#include "runtime/writer/process.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/numerics/default_buckets.h"
#include "runtime/spool/root.h"
#include "runtime/spool/roster.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/identity.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd {
namespace {

using spool::Ending;

// A failure this soon after a close() may have the same cause.
constexpr double kSameEndSeconds = 30;

std::string KeyOfRun(const StreamHeader& header) {
  return absl::StrCat(header.address, "\n", header.address.empty() ? header.log_dir : header.run,
                      "\n", header.rank);
}

// Only a rule asks to hear of a finish, and only rank 0 finishes a run.
bool MayBeToldAsFinished(const StreamHeader& header) {
  return header.rank == 0 && header.subrun.empty() &&
         (!header.address.empty() || !header.config.empty());
}

}  // namespace

Process& Process::Get() {
  // Never destroyed: writers with static storage may outlive any destructor.
  static auto* const kProcess = new Process();
  return *kProcess;
}

Process::Process() : ending_is_excused_(IsForkedChild()) {
  // A fork while another thread is building one of these statics would hang the child on it.
  WritersMutex();
  DefaultBucketCounter::BuildTables();
  pthread_atfork([]() ABSL_NO_THREAD_SAFETY_ANALYSIS { WritersMutex().lock(); },
                 []() ABSL_NO_THREAD_SAFETY_ANALYSIS { WritersMutex().unlock(); },
                 []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
                   Get().AfterForkInChild();
                   WritersMutex().unlock();
                 });
  if (on_exit([](int status, void* /*unused*/) { Get().OnExit(status & 0xFF); }, nullptr) != 0) {
    Tell("warning: cannot register an exit handler, so writers need closing by hand");
  }
}

void Process::Add(Member* writer, const StreamHeader& header) {
  if (header.subrun.empty() && std::ranges::any_of(writers_, [&](const Member* other) {
        return other->CollidesWith(header);
      })) {
    Tell(
        absl::StrFormat("warning: two writers with different log_dirs both have the name %s, so "
                        "TensorBoard shows them as one run. Give each its own run=",
                        Quoted(header.run)));
  }
  writers_.push_back(writer);
}

void Process::Remove(Member* writer) { std::erase(writers_, writer); }

Attempts& Process::AttemptsAt(const StreamHeader& header) {
  Attempts& attempts = attempts_[KeyOfRun(header)];
  // A run may have a thousand sub-runs, so opening one must not scan every writer.
  if (!header.subrun.empty()) return attempts;
  for (const Member* writer : writers_) writer->ShareLastSteps(attempts);
  return attempts;
}

absl::StatusOr<std::shared_ptr<OpenStream>> Process::StartStream(const Destination& destination) {
  absl::Status first_error;
  for (const std::string& root : spool::CandidateRoots()) {
    absl::StatusOr<std::shared_ptr<OpenStream>> stream = StartStreamIn(root, destination);
    if (!stream.ok()) {
      first_error.Update(stream.status());
      continue;
    }
    if (!first_error.ok() && !std::exchange(told_of_fallback_, true)) {
      Tell(absl::StrFormat("warning: %s; using the spool %s", first_error.message(), root));
    }
    Prune();
    return stream;
  }
  return first_error;
}

absl::StatusOr<std::shared_ptr<OpenStream>> Process::StartStreamIn(const std::string& root,
                                                                   const Destination& destination) {
  auto stream = std::make_shared<OpenStream>();
  stream->run = destination.header.run;
  stream->address = destination.header.address;
  stream->exit_wait = destination.exit_wait;
  stream->interrupts_at_start = InterruptCount();
  stream->link = link_.lock();
  if (!stream->link || stream->link->root() != root || stream->link->dir()->Removed()) {
    SUMMARYD_ASSIGN_OR_RETURN(stream->link, JobLink::Open(root, destination));
  }
  StreamHeader header = destination.header;
  header.stream_id = RandomId();
  if (header.job_id == 0) header.job_id = stream->link->job_id();
  header.opened_unix_seconds = UnixSeconds();
  header.pid = static_cast<uint32_t>(getpid());
  SUMMARYD_ASSIGN_OR_RETURN(
      stream->writer,
      spool::StreamWriter::Create(stream->link->dir(), header.stream_id, EncodeStreamHeader(header),
                                  ending_is_excused_ || finishing_since_));
  link_ = stream->link;
  open_streams_.Add(stream->writer->control());
  stream->link->Follow(header.attempt_id);
  stream->link->SuperviseHelper();
  return stream;
}

void Process::CloseStream(std::shared_ptr<OpenStream> stream, const Destination& destination,
                          std::string_view exit) {
  open_streams_.Remove(stream->writer->control());
  stream->writer->Close(exit.empty() ? ExitAtClose(stream, destination) : exit);
  last_closed_ = {{.destination = destination, .step = stream->writer->control().last_step}};
  closed_unix_seconds_ = UnixSeconds();
  oom_kills_outlived_ = stream->writer->control().oom_kills.outlived;
  closed_.push_back(std::move(stream));
}

std::string Process::ExitAtClose(const std::shared_ptr<OpenStream>& stream,
                                 const Destination& destination) {
  const StreamHeader& header = destination.header;
  if (header.subrun.empty()) awaiting_status_.erase(KeyOfRun(header));
  // After another notice, or after more steps, the job may yet go on or fail. Its exit decides
  // then.
  last_closed_as_preempted_ =
      !ending_is_excused_ && open_streams_.NoticeBehind(Ending::kError) == SIGTERM;
  if (last_closed_as_preempted_) return EncodePreemption(SIGTERM);
  if (stream->is_cut_short || cut_short_ || !stops_.empty() ||
      InterruptCount() != stream->interrupts_at_start ||
      open_streams_.NoticeBehind(Ending::kSuccess) != 0) {
    return EncodeEarlyEnd();
  }
  // A notebook kernel or a forked child has no status to report, so its close() is the finish.
  if (ending_is_excused_ || !MayBeToldAsFinished(header)) return "";
  awaiting_status_[KeyOfRun(header)] = {
      .run = {.destination = destination, .step = stream->writer->control().last_step},
      .stream = stream};
  return EncodeEndBeforeStatus();
}

absl::Status Process::SendExit(const Destination& destination, int64_t step, std::string_view exit,
                               absl::FunctionRef<void(spool::StreamControl&)> prepare) {
  SUMMARYD_ASSIGN_OR_RETURN(std::shared_ptr<OpenStream> stream, StartStream(destination));
  spool::StreamControl& control = stream->writer->control();
  open_streams_.Remove(control);
  control.last_step = step;
  prepare(control);
  stream->writer->Close(exit);
  closed_.push_back(std::move(stream));
  return absl::OkStatus();
}

void Process::Prune() {
  std::erase_if(awaiting_status_, [](const auto& awaiting) {
    const std::shared_ptr<OpenStream> stream = awaiting.second.stream.lock();
    return stream && stream->writer->control().status_is_unwanted != 0;
  });
  std::erase_if(closed_, [](const std::shared_ptr<OpenStream>& stream) {
    if (stream->writer->control().delivered == 0) return false;
    stream->link->PrintNotices();
    return true;
  });
}

void Process::ExcuseEnding() {
  const WritersLock lock;
  ending_is_excused_ = true;
  open_streams_.Excuse();
}

void Process::EndByInterrupt() {
  {
    const WritersLock lock;
    if (const uint32_t notice = open_streams_.NoticeBehind(Ending::kError); notice != 0)
      ReportEnd(EncodePreemption(notice));
  }
  ExcuseEnding();
}

void Process::ReportEnd(const std::string& exit) {
  if (std::exchange(ending_is_excused_, true)) return;
  awaiting_status_.clear();
  cut_short_ = true;
  bool reported = false;
  for (Member* writer : writers_) reported |= writer->EndStream(exit);
  if (reported) return;
  // A worker that is killed for lack of memory often makes the job close its writer and then fail.
  const auto count_from_close = [&](spool::StreamControl& control) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (UnixSeconds() < closed_unix_seconds_ + kSameEndSeconds)
      control.oom_kills.outlived = control.oom_kills.last_read = oom_kills_outlived_;
  };
  for (const LastClosed& last : std::exchange(last_closed_, {}))
    SendExit(last.destination, last.step, exit, count_from_close).IgnoreError();
}

void Process::Fail(std::string_view type, std::string_view message, std::string_view source) {
  if (WritersLock::Reentered()) return;
  const WritersLock lock;
  const uint32_t notice = open_streams_.NoticeBehind(Ending::kError);
  ReportEnd(notice != 0 ? EncodePreemption(notice) : EncodeFailure(type, message, source));
}

void Process::ReportStatus(int status) {
  // A shell gives 128 and the signal's number for a command that a signal ended, and handlers and
  // launchers follow that custom.
  uint32_t notice =
      open_streams_.NoticeBehind(status == 0 ? Ending::kSuccess : Ending::kOtherStatus);
  const bool names_notice =
      status == 128 + SIGTERM ||
      (status > 128 && std::cmp_equal(status - 128, open_streams_.last_signal()));
  if (names_notice) notice = status - 128;
  // A job that Ctrl-C or a rule asked to end may choose any status.
  const bool was_asked = status == 128 + SIGINT || InterruptCount() > 0 || !stops_.empty();
  if (notice != 0) {
    if (last_closed_as_preempted_) last_closed_.clear();
    ReportEnd(EncodePreemption(notice));
  } else if (status != 0 && !was_asked) {
    ReportEnd(EncodeFailure(absl::StrCat("exit status ", status), "", ""));
  }
  if (status != 0) {
    cut_short_ = true;
    return;
  }
  for (Member* writer : writers_) writer->EndStream("");
  Prune();
  // Under `summaryd run`, the status that counts is the whole command's.
  if (awaiting_status_.empty() || spool::AddSuccessToRoster()) return;
  for (const auto& [key, awaiting] : std::exchange(awaiting_status_, {})) {
    // If a wait for the run's data has given up, another wait would only repeat its warning.
    const std::shared_ptr<OpenStream> data = awaiting.stream.lock();
    const bool gave_up = data && data->awaited && data->writer->control().delivered == 0;
    if (SendExit(awaiting.run.destination, awaiting.run.step, "").ok())
      closed_.back()->awaited = gave_up;
  }
}

void Process::OnExit(int status) {
  if (!WritersLock::Reentered()) {
    const WritersLock lock;
    ReportStatus(status);
  }
  Finish(NeverInterrupted);
}

void Process::Finish(Interrupted interrupted) {
  if (WritersLock::Reentered()) {
    // The helper delivers what the streams hold, as after a kill.
    if (open_streams_.NoticeBehind(Ending::kKill) == 0) open_streams_.Excuse();
    return;
  }
  std::vector<std::shared_ptr<OpenStream>> waiting;
  Instant since;
  {
    const WritersLock lock;
    if (!finishing_since_) finishing_since_ = Now();
    since = *finishing_since_;
    // Python calls this before the exit status is known, so OnExit() may need these runs again.
    std::vector<LastClosed> runs;
    for (Member* writer : writers_) {
      if (writer->EndStream("") && !last_closed_.empty() &&
          last_closed_.back().destination.header.subrun.empty()) {
        runs.push_back(last_closed_.back());
      }
    }
    if (!runs.empty()) last_closed_ = std::move(runs);
    for (const std::shared_ptr<OpenStream>& stream : closed_) {
      if (!std::exchange(stream->awaited, true)) waiting.push_back(stream);
    }
  }
  AwaitDelivery(waiting, since, interrupted);
  const WritersLock lock;
  Prune();
}

void Process::AfterForkInChild() {
  ending_is_excused_ = true;
  open_streams_.AfterForkInChild();
  awaiting_status_.clear();
  for (Member* writer : writers_) writer->ForgetStream();
  closed_.clear();
}

}  // namespace summaryd
