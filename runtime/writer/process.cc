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
#include "runtime/wire/encode.h"
#include "runtime/writer/identity.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd {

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
  Attempts& attempts = attempts_[absl::StrCat(header.address, "\n",
                                              header.address.empty() ? header.log_dir : header.run,
                                              "\n", header.rank)];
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
  stream->stop_signals_at_start = StopSignalCount();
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
  ReplaceOpenControl(nullptr, &stream->writer->control());
  stream->link->Follow(header.attempt_id);
  stream->link->SuperviseHelper();
  return stream;
}

void Process::CloseStream(std::shared_ptr<OpenStream> stream, const Destination& destination,
                          std::string_view exit) {
  ReplaceOpenControl(&stream->writer->control(), nullptr);
  const bool is_early = stream->is_cut_short || cut_short_ || !stops_.empty() ||
                        StopSignalCount() != stream->stop_signals_at_start;
  stream->writer->Close(exit.empty() && is_early ? EncodeEarlyEnd() : exit);
  last_closed_ = {{.destination = destination, .step = stream->writer->control().last_step}};
  closed_.push_back(std::move(stream));
}

void Process::Prune() {
  std::erase_if(closed_, [](const std::shared_ptr<OpenStream>& stream) {
    if (stream->writer->control().delivered == 0) return false;
    stream->link->PrintNotices();
    return true;
  });
}

void Process::ReplaceOpenControl(spool::StreamControl* from, spool::StreamControl* to) {
  for (std::atomic<spool::StreamControl*>& slot : open_controls_) {
    spool::StreamControl* expected = from;
    if (slot.compare_exchange_strong(expected, to)) return;
  }
}

void Process::ExcuseEnding() {
  const WritersLock lock;
  ending_is_excused_ = true;
  ExcuseFromSignalHandler();
}

void Process::ExcuseFromSignalHandler() {
  for (const std::atomic<spool::StreamControl*>& slot : open_controls_) {
    if (spool::StreamControl* control = slot) control->death_is_normal = 1;
  }
}

void Process::Fail(std::string_view type, std::string_view message, std::string_view source) {
  if (WritersLock::Reentered()) return;
  const WritersLock lock;
  if (std::exchange(ending_is_excused_, true)) return;
  const std::string exit = EncodeFailure(type, message, source);
  bool reported = false;
  for (Member* writer : writers_) reported |= writer->EndStream(exit);
  if (reported) return;
  for (const LastClosed& last : std::exchange(last_closed_, {})) {
    if (const auto stream = StartStream(last.destination); stream.ok()) {
      (*stream)->writer->control().last_step = last.step;
      CloseStream(*stream, last.destination, exit);
    }
  }
}

void Process::OnExit(int status) {
  // A shell gives 130 for a command that Ctrl-C ended, and launchers pass that on.
  bool failed = status != 0 && status != 128 + SIGINT && StopSignalCount() == 0;
  if (failed && !WritersLock::Reentered()) {
    const WritersLock lock;
    failed = stops_.empty();  // A job that a rule asked to end may choose any status.
  }
  if (failed) Fail(absl::StrCat("exit status ", status), "", "");
  Finish(NeverInterrupted);
}

void Process::Finish(Interrupted interrupted) {
  if (WritersLock::Reentered()) {
    ExcuseFromSignalHandler();  // The helper delivers what the streams hold, as after a kill.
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
  for (std::atomic<spool::StreamControl*>& slot : open_controls_) slot = nullptr;
  for (Member* writer : writers_) writer->ForgetStream();
  closed_.clear();
}

}  // namespace summaryd
