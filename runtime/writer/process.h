#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/writer/attempts.h"
#include "runtime/writer/destination.h"
#include "runtime/writer/open_stream.h"
#include "runtime/writer/signal_safe_streams.h"

namespace summaryd {

// What the writers of a process share, and what happens to them when it forks, fails or exits.
class Process {
 public:
  // What Process needs of a writer. Calls come with WritersMutex() held.
  class Member {
   public:
    virtual ~Member() = default;
    // Ends the writer's stream with `exit`, a summaryd.v1.Exit. False if the writer was closed.
    virtual bool EndStream(std::string_view exit) = 0;
    // Whether it is open, and writes to the folder of `header` though it has another log_dir.
    virtual bool CollidesWith(const StreamHeader& header) const = 0;
    // Brings `attempts` up to date with its tags, if they are its run's.
    virtual void ShareLastSteps(const Attempts& attempts) const = 0;
    // In a forked child: the stream stays with the parent.
    virtual void ForgetStream() = 0;
  };

  // The first call installs the fork and exit handlers.
  static Process& Get();

  void Add(Member* writer, const StreamHeader& header)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void Remove(Member* writer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // What the writers of that run share, with the last steps that they have logged so far.
  Attempts& AttemptsAt(const StreamHeader& header) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Starts a stream in the first spool that works, and the job's helper if it has none.
  absl::StatusOr<std::shared_ptr<OpenStream>> StartStream(const Destination& destination)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Closes `stream`. The process waits for its delivery at exit, unless close() has done so by
  // then.
  void CloseStream(std::shared_ptr<OpenStream> stream, const Destination& destination,
                   std::string_view exit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Sends a stream that holds nothing but `exit`, for a run whose writer has closed. `prepare` may
  // change its control block first.
  absl::Status SendExit(
      const Destination& destination, int64_t step, std::string_view exit,
      absl::FunctionRef<void(spool::StreamControl&)> prepare = [](spool::StreamControl&) {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Forgets the closed streams that were delivered. Once none is left, the helper may exit.
  void Prune() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Returns true only the first time that it is called with an incident.
  bool IsNewStop(const std::string& incident) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) {
    return stops_.insert(incident).second;
  }

  // However this process ends from now on, that is no cause for an alert. For notebook kernels.
  void ExcuseEnding() ABSL_LOCKS_EXCLUDED(WritersMutex());

  SignalSafeStreams& open_streams() { return open_streams_; }

  // The process is ending as after Ctrl-C, which may be how it handles a scheduler's notice.
  void EndByInterrupt() ABSL_LOCKS_EXCLUDED(WritersMutex());

  // While this is on, a writer that closes has not finished its run.
  void SetCutShort(bool on) { cut_short_ = on; }

  // Reports an uncaught exception. It is a failure, unless the job was preempted.
  void Fail(std::string_view type, std::string_view message, std::string_view source)
      ABSL_LOCKS_EXCLUDED(WritersMutex());

  // Closes every writer, and waits for as long as delivery advances. Runs at exit.
  void Finish(Interrupted interrupted) ABSL_LOCKS_EXCLUDED(WritersMutex());

 private:
  Process();
  absl::StatusOr<std::shared_ptr<OpenStream>> StartStreamIn(const std::string& root,
                                                            const Destination& destination)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void OnExit(int status) ABSL_LOCKS_EXCLUDED(WritersMutex());
  void AfterForkInChild() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Gives `exit` to the open runs, or else to those that were closed last. Only the first call
  // does.
  void ReportEnd(const std::string& exit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void ReportStatus(int status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Returns the exit of a stream that closes with no failure to report.
  std::string ExitAtClose(const std::shared_ptr<OpenStream>& stream, const Destination& destination)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  struct LastClosed {
    Destination destination;
    int64_t step;
  };
  // A run that has finished if the process exits with status 0.
  struct AwaitingStatus {
    LastClosed run;
    std::weak_ptr<OpenStream> stream;
  };

  std::vector<Member*> writers_ ABSL_GUARDED_BY(WritersMutex());
  std::weak_ptr<JobLink> link_ ABSL_GUARDED_BY(WritersMutex());
  std::vector<std::shared_ptr<OpenStream>> closed_ ABSL_GUARDED_BY(WritersMutex());
  // The last writer that was closed, or all that Finish() closed.
  std::vector<LastClosed> last_closed_ ABSL_GUARDED_BY(WritersMutex());
  std::map<std::string, AwaitingStatus> awaiting_status_ ABSL_GUARDED_BY(WritersMutex());
  // When a stream was last closed, and how many out-of-memory kills it had outlived.
  double closed_unix_seconds_ ABSL_GUARDED_BY(WritersMutex()) = 0;
  uint64_t oom_kills_outlived_ ABSL_GUARDED_BY(WritersMutex()) = 0;
  bool last_closed_as_preempted_ ABSL_GUARDED_BY(WritersMutex()) = false;
  std::map<std::string, Attempts> attempts_ ABSL_GUARDED_BY(WritersMutex());
  std::optional<Instant> finishing_since_ ABSL_GUARDED_BY(WritersMutex());
  std::set<std::string> stops_ ABSL_GUARDED_BY(WritersMutex());
  bool ending_is_excused_ ABSL_GUARDED_BY(WritersMutex());
  std::atomic<bool> cut_short_ = false;
  bool told_of_fallback_ ABSL_GUARDED_BY(WritersMutex()) = false;
  SignalSafeStreams open_streams_;
};

}  // namespace summaryd
