#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/numerics/histogram.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/destination.h"
#include "runtime/writer/outlet.h"
#include "runtime/writer/own_alerts.h"
#include "runtime/writer/process.h"
#include "runtime/writer/tag_checker.h"
#include "runtime/writer/watches.h"

namespace summaryd {

// When a value was logged. With no step it is logged at 0, and with no time, now.
struct When {
  std::optional<int64_t> step;
  std::optional<double> wall_time_unix_seconds;
  // False for what a watch or a tap logs: it has judged the values itself, and no stop is raised.
  bool checked = true;
};

// A wrong call's error, with its tag in front.
absl::Status About(std::string_view tag, const absl::Status& status);

// While this is set, the thread's Add, Tap and Purge calls do nothing, on any writer. A watch sets
// it while it runs a step's code again.
inline thread_local bool is_replaying = false;

// The Writer behind the C++ and Python APIs. Safe to use from any thread and in forked children.
// It encodes summaries, checks them with a TagChecker, and appends them through an Outlet.
//
// Aborted means that the call worked, and that a rule asks the job to end. Cancelled means that
// `run_wait` interrupted the call's wait, for room in the spool or for an alert. Any other error is
// the caller's mistake, and names the tag. Trouble with the values or with the world is reported on
// stderr. When an Add call returns, its record outlives the process. Adding after Close() starts a
// new stream.
class WriterCore final : public Process::Member {
 public:
  static absl::StatusOr<std::unique_ptr<WriterCore>> Create(const WriterOptions& options);

  // Closes without waiting; the process waits at its exit.
  ~WriterCore() override;

  absl::Status AddScalar(std::string_view tag, double value, const When& when);
  // With a wrong tag among them, none is logged.
  using TaggedScalar = std::pair<std::string_view, double>;
  absl::Status AddScalars(std::span<const TaggedScalar> scalars, const When& when);
  absl::Status AddHistogram(std::string_view tag, const TensorView& values, const Bins& bins,
                            const When& when);
  absl::Status AddHistogram(std::string_view tag, const Histogram& histogram, const When& when);
  // `original` is for pixels that were made elsewhere, from values that are to be checked.
  absl::Status AddImage(std::string_view tag, const TensorView& pixels, std::string_view format,
                        const When& when, const std::optional<Stats>& original = std::nullopt);
  absl::Status AddText(std::string_view tag, std::string_view text, const When& when);
  // Raises an incident of the user's own. `severity` is "info", "warning" or "critical".
  absl::Status Alert(std::string_view text, std::string_view severity);
  // Has TensorBoard forget this step and all later ones, as purge_step does.
  void Purge(int64_t step);
  // Any other kind. An empty result from `encode` stands for a record that would be too large.
  absl::Status Add(std::string_view tag, const Reading& reading, const When& when,
                   absl::FunctionRef<std::string(const Point&)> encode);

  // Checks a tensor without storing it. With `may_be_mask`, a tensor whose only bad values are -Inf
  // is harmless. `order` is its place in LoggingOrder, or 0 for now. Never returns Aborted.
  absl::Status Tap(std::string_view tag, const Stats& stats, int64_t step, uint64_t order = 0,
                   bool may_be_mask = true);

  // While a watch is open, the finding of a logged value waits in the spool for the end of the
  // watch's step. The watch's findings then reach the daemon with it, and give its cause.
  void OpenWatch();
  void CloseWatch();
  // The job may be killed before that step ends. So a call whose finding is held has the watches
  // report at once what they know. `ask` does that, and returns whether they have nothing more to
  // add. It is called without the lock, and may return Cancelled. Set it before the first call.
  using Ask = std::function<absl::StatusOr<bool>(int64_t logged_step, std::optional<double> loss)>;
  void AskWatchesThrough(Ask ask) { ask_ = std::move(ask); }
  // Returns the attempt that a watch's step belongs to.
  uint32_t AttemptOfStep(int64_t step, bool is_first_step);
  // While a loss scaler is watched, bad values wait to learn whether the scaler skipped their step.
  void WatchScaler(bool watching);
  // Reports a step that ended at that time.
  absl::Status ReportStep(std::span<const TaggedFinding> findings, int64_t step,
                          double unix_seconds, bool skipped);
  // For the middle of a step.
  void ReportFindings(std::span<const TaggedFinding> findings);
  // For what is no step, and so has no end for its findings to wait for.
  absl::Status ReportApart(std::span<const TaggedFinding> findings);
  // Logs the command line, the git commit and the host, unless this writer has done so.
  void RecordRunInfo();
  // The tags of the scalars that the user has logged here and in the sub-runs.
  std::vector<std::string> ScalarTags() const;
  // Reports that an error has turned a part of a watch off.
  absl::Status ReportUnchecked(std::string_view what, std::string_view why, int64_t step);
  absl::Status AddMagnitudes(std::span<const Magnitudes> rows, double unix_seconds);
  // Reports the held values as harmless. For a flush within a step that the scaler is about to
  // skip.
  void ExcuseHeld();
  // Aborted if a rule asks the job to end, as from an Add call.
  absl::Status CheckStop();

  // Returns the step of the latest summary or watched step, or nothing if the writer is closed.
  std::optional<int64_t> LatestStep() const;
  // Returns the step of the user's latest summary, if there has been one since the last call.
  std::optional<int64_t> TakeLoggedStep();

  // A sub-run is a writer for a folder below this writer's, and its incidents are this run's.
  // Flush() and Close() cover it. This writer owns the result of SubRun(), and the caller owns the
  // result of OpenSubRun().
  absl::StatusOr<WriterCore*> SubRun(const std::string& name);
  absl::StatusOr<std::unique_ptr<WriterCore>> OpenSubRun(std::string_view name);

  // Whether readers can now see all that this writer and its forked copies have logged.
  bool Flush(double timeout_seconds, Interrupted interrupted = NeverInterrupted);

  // Waits until all of that is synced, for as long as delivery advances.
  void Close(Interrupted interrupted = NeverInterrupted);

  const std::string& log_dir() const { return log_dir_; }
  bool has_address() const { return has_address_; }
  int64_t rank() const { return rank_; }

 private:
  // One call's worth of logging.
  struct Call {
    Point point;
    double now_unix_seconds;
    bool has_step;
    bool checked;
    bool has_more = false;  // More values of the same call follow, so it does not wait yet.
  };

  WriterCore(Destination destination, Attempts& attempts, std::shared_ptr<Watches> watches);
  static std::unique_ptr<WriterCore> Open(Destination destination,
                                          std::optional<int64_t> purge_step,
                                          std::shared_ptr<Watches> watches);
  static Call MakeCall(std::string_view tag, const When& when);

  // Looks for a finding in `reading` and appends `record`. An empty record is one that cannot be
  // stored, for `reason`.
  absl::Status Log(const Call& call, const Reading& reading, std::string_view record,
                   spool::Weight weight, std::string_view reason = "")
      ABSL_LOCKS_EXCLUDED(WritersMutex());
  absl::Status Store(const Call& call, const Reading& reading, std::string_view record,
                     spool::Weight weight, std::string_view reason)
      ABSL_LOCKS_EXCLUDED(WritersMutex());
  absl::Status LogScalar(const Call& call, double value) ABSL_LOCKS_EXCLUDED(WritersMutex());
  // The fast path, for a finite value of a healthy tag. Returns false, with nothing done, in any
  // other case.
  bool TryLogScalar(const Call& call, double value) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  absl::Status AppendAfterWait(std::string_view record, spool::Weight weight)
      ABSL_LOCKS_EXCLUDED(WritersMutex());

  // Ends a call that may have made findings. Returns `status`, unless the wait is interrupted.
  absl::Status AwaitAlerts(absl::Status status = absl::OkStatus())
      ABSL_LOCKS_EXCLUDED(WritersMutex());
  absl::Status AskWatches() ABSL_LOCKS_EXCLUDED(WritersMutex());
  // Keeps the outlet going, and reports the values that have waited too long for a scaler.
  void Maintain(double now_unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void MaintainIfDue(double now_unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  void Report(const Point& point, Finding finding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // For a finding that is about no value. False if the spool has no room for it.
  bool ReportAtOnce(std::string_view tag, int64_t step, Finding finding)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  int64_t LastStep() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void ReportAll(std::span<const TaggedFinding> findings)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void ReleaseFindings() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  void ShareLastSteps(const Attempts& attempts) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;
  bool EndStream(std::string_view exit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;
  bool CollidesWith(const StreamHeader& header) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;
  void ForgetStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;

  const std::string log_dir_;
  const bool has_address_;
  const int64_t rank_;
  Outlet outlet_ ABSL_GUARDED_BY(WritersMutex());
  absl::flat_hash_map<std::string, std::unique_ptr<WriterCore>> subruns_
      ABSL_GUARDED_BY(WritersMutex());

  Attempts* const attempts_ ABSL_PT_GUARDED_BY(WritersMutex());
  const std::shared_ptr<Watches> watches_;  // WritersMutex() guards what it points to.
  TagChecker tags_ ABSL_GUARDED_BY(WritersMutex());

  WriterCore* root_ = this;  // The writer that owns this one, if it came from SubRun().
  Ask ask_;
  struct HeldValue {
    std::string tag;
    int64_t step;
    std::optional<double> loss;  // The value, if it is a loss.
  };
  // A logged value that has gone bad, until the watches have answered for it.
  std::optional<HeldValue> to_ask_about_ ABSL_GUARDED_BY(WritersMutex());
  spool::StepCounter watched_steps_ ABSL_GUARDED_BY(WritersMutex());
  OwnAlerts own_alerts_ ABSL_GUARDED_BY(WritersMutex());
  std::optional<int64_t> logged_step_ ABSL_GUARDED_BY(WritersMutex());
  bool has_run_info_ ABSL_GUARDED_BY(WritersMutex()) = false;
  bool told_of_timeout_ ABSL_GUARDED_BY(WritersMutex()) = false;
};

}  // namespace summaryd
