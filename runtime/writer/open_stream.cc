#include "runtime/writer/open_stream.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "runtime/base/text.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kNoProgressTimeout = 10'000ms;
// A daemon that was stuck gets one more try of this length, in case it is back.
constexpr Duration kFreshTry = 1000ms;
constexpr Duration kReportInterval = 5000ms;

// Sleeps until the Shipper reports progress. `give_up` is asked after `done`.
bool Await(OpenStream& stream, Instant deadline, absl::FunctionRef<bool()> done,
           absl::FunctionRef<bool()> give_up) {
  spool::StreamControl& control = stream.writer->control();
  while (true) {
    const uint32_t changes = control.changes;
    // Asked first: the Shipper posts its notices before it reports the progress.
    const bool finished = done();
    bool has_helper = true;
    {
      const WritersLock lock;
      stream.link->PrintNotices();
      if (!finished) has_helper = stream.link->SuperviseHelper();
    }
    if (finished) return true;
    if (!has_helper || give_up() || Now() >= deadline) return false;
    spool::WaitForBump(control.changes, changes, std::min<Duration>(deadline - Now(), 50ms));
  }
}

bool HasTimedOut(const OpenStream& stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) {
  return stream.link->HasTimedOut(stream.address, stream.writer->control().progress_unix_seconds);
}

// Decides when a wait that follows delivery has to end.
class ProgressTimer {
 public:
  explicit ProgressTimer(Interrupted interrupted) : interrupted_(interrupted) {}

  // Why the wait for `stream` has to end. Empty while it may go on.
  std::string ReasonToEnd(OpenStream& stream) {
    if (interrupted_() || StopSignalCount() != signals_) return "a signal ended the wait";
    const double progress = stream.writer->control().progress_unix_seconds;
    if (std::exchange(progress_, progress) != progress) {
      const absl::Duration age = absl::Seconds(std::clamp(UnixSeconds() - progress, 0.0, 60.0));
      progress_seen_ = std::max(progress_seen_, Now() - absl::ToChronoNanoseconds(age));
    }
    const WritersLock lock;
    if (Now() < progress_seen_ + (HasTimedOut(stream) ? kFreshTry : kNoProgressTimeout)) return "";
    stream.link->NoteTimeout(stream.address);
    return "delivery made no progress for 10 s";
  }

  // A stream that was delivered is progress too.
  void Restart() { progress_seen_ = Now(); }

 private:
  Interrupted interrupted_;
  uint32_t signals_ = StopSignalCount();
  double progress_ = 0;
  Instant progress_seen_ = Now();
};

std::string WhatWaits(const OpenStream& stream) {
  const uint64_t backlog = spool::Backlog(stream.writer->control());
  return backlog > 0 ? Plural(backlog, "record") + " waiting" : "its end or its alerts are waiting";
}

void TellOfUndelivered(const OpenStream& stream, const std::string& reason) {
  Tell(absl::StrFormat(
      "run %s is not fully delivered (%s): %s. What is left is in %s. `summaryd sync` or the next "
      "job on this host delivers it, if that folder outlives this job; a container's own disk "
      "does not",
      Quoted(stream.run), WhatWaits(stream), reason, stream.link->dir()->path()));
}

}  // namespace
bool AwaitFlush(OpenStream& stream, uint32_t request, Instant deadline, Interrupted interrupted) {
  const spool::StreamControl& control = stream.writer->control();
  return Await(
      stream, deadline,
      [&] {
        return static_cast<int32_t>(control.flush_done - request) >= 0 || control.delivered != 0;
      },
      [&] { return control.away_since_unix_seconds != 0 || interrupted(); });
}

void AwaitAlerts(OpenStream& stream, const spool::PerLane<uint64_t>& appended, Instant deadline,
                 Interrupted interrupted) {
  using enum spool::Lane;
  const spool::StreamControl& control = stream.writer->control();
  const auto is_over = [&] {
    return control.delivered != 0 || (control.told.Load() >= appended[kUrgent] &&
                                      (control.written[kData].Load() >= appended[kData] ||
                                       control.away_since_unix_seconds != 0));
  };
  Await(stream, deadline, is_over, interrupted);
}

bool IsWorthWaitingFor(const OpenStream& stream) {
  return stream.writer->control().away_since_unix_seconds == 0 && !HasTimedOut(stream);
}

void AwaitRoom(OpenStream& stream, absl::FunctionRef<bool()> has_room, Interrupted interrupted) {
  spool::StreamControl& control = stream.writer->control();
  ProgressTimer timer(interrupted);
  control.findings_held_until_unix_seconds = 0;
  control.sync_requested = 1;
  stream.link->dir()->Ring();
  Await(
      stream, Instant::max(),
      [&] {
        const WritersLock lock;
        return has_room();
      },
      [&] { return !timer.ReasonToEnd(stream).empty() || control.away_since_unix_seconds != 0; });
}

void AwaitDelivery(std::span<const std::shared_ptr<OpenStream>> streams, Instant since,
                   Interrupted interrupted) {
  Instant next_report = Now() + kReportInterval;
  ProgressTimer timer(interrupted);
  std::set<std::string> told_runs;  // Report each run once, and not again for each of its sub-runs.
  for (const std::shared_ptr<OpenStream>& stream : streams) {
    const spool::StreamControl& control = stream->writer->control();
    std::string reason;
    const auto must_end = [&] {
      reason = timer.ReasonToEnd(*stream);
      if (Now() - since >= stream->exit_wait) reason = "SUMMARYD_EXIT_WAIT ended the wait";
      // Closing has made the Shipper try again, so give up only once that try has failed.
      if (control.away_since_unix_seconds != 0 && control.last_try_failed != 0) {
        reason = "the daemon is not taking it (" + Printable(control.last_error.Load()) + ")";
      }
      if (reason.empty() && Now() > next_report) {
        next_report = Now() + kReportInterval;
        Tell(absl::StrFormat("waiting for the delivery of run %s: %s", Quoted(stream->run),
                             WhatWaits(*stream)));
      }
      return !reason.empty();
    };
    if (Await(*stream, Instant::max(), [&] { return control.delivered != 0; }, must_end)) {
      timer.Restart();
    } else if (told_runs.insert(stream->run).second) {
      TellOfUndelivered(*stream, reason.empty() ? "no helper can be started" : reason);
    }
  }
}

}  // namespace summaryd
