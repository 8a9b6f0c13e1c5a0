#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/findings/skip_gate.h"
#include "runtime/findings/tracker.h"
#include "runtime/numerics/histogram.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/destination.h"
#include "runtime/writer/process.h"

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

struct StopRequest {
  std::string incident;
  std::string text;
};
// Takes the message of an Aborted status.
StopRequest ParseStop(const std::string& message);

// The Writer behind the C++ and Python APIs. Safe to use from any thread and in forked children.
//
// Aborted means that the call worked, and that a rule asks the job to end. Any other error is the
// caller's mistake, and names the tag. Trouble with the values or with the
// world is reported on stderr and never blocks. When an Add call returns, its record outlives the
// process. Adding after Close() starts a new stream.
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
  // As purge_step does.
  void Purge(int64_t step);
  // Any other kind. An empty result from `encode` stands for a record that would be too large.
  absl::Status Add(std::string_view tag, const Reading& reading, const When& when,
                   absl::FunctionRef<std::string(const Point&)> encode);

  // Checks a tensor and stores nothing of it. One whose only bad kind is -Inf may be taken for a
  // mask. `unix_seconds` is when it was computed. Never gives Aborted.
  absl::Status Tap(std::string_view tag, const Stats& stats, int64_t step, double unix_seconds,
                   bool may_be_mask = true);

  // For a watch. While any watches a loss scaler, what is logged waits to hear if its step counted.
  void WatchScaler(bool watching);
  // Reports a step that ended at that time.
  void ReportStep(std::span<const TaggedFinding> findings, int64_t step, double unix_seconds,
                  bool skipped);
  void AddMagnitudes(std::span<const Magnitudes> rows, double unix_seconds);
  // Before a flush in the middle of a step that the scaler is about to skip.
  void ExcuseHeld();
  // Aborted if a rule asks the job to end, as from an Add call.
  absl::Status CheckStop();

  // Of the latest summary or watched step. Nothing if the writer is closed.
  std::optional<int64_t> LatestStep() const;

  // A writer for a folder below this one's, whose incidents are this run's. Flush() and Close()
  // cover it. The first kind is kept for as long as this writer; the second is the caller's.
  absl::StatusOr<WriterCore*> SubRun(const std::string& name);
  absl::StatusOr<std::unique_ptr<WriterCore>> OpenSubRun(std::string_view name);

  // Whether readers can now see all that this writer and its forked copies have logged.
  bool Flush(double timeout_seconds, Interrupted interrupted = NeverInterrupted);

  // Waits, 10 s at most, until all of that is synced.
  void Close(Interrupted interrupted = NeverInterrupted);

  const std::string& log_dir() const { return log_dir_; }
  bool has_address() const { return has_address_; }
  int64_t rank() const { return rank_; }

 private:
  struct TagState {
    TagHealth health;
    std::unique_ptr<TagHealth> harmless;  // For masks and skipped steps, while there are any.
    bool logged_without_step = false;
  };

  // One call's worth of logging.
  struct Call {
    Point point;
    double now_unix_seconds;
    bool has_step;
    bool checked;
  };

  explicit WriterCore(Destination destination)
      : log_dir_(destination.log_dir),
        has_address_(!destination.header.address.empty()),
        rank_(destination.header.rank),
        destination_(std::move(destination)) {}

  static std::unique_ptr<WriterCore> Open(Destination destination,
                                          std::optional<int64_t> purge_step);
  static Call MakeCall(std::string_view tag, const When& when);

  // Looks for a finding in `reading` and appends `record`. An empty record is one that cannot be
  // stored, for `reason`.
  absl::Status Log(const Call& call, const Reading& reading, std::string_view record,
                   spool::Weight weight, std::string_view reason = "")
      ABSL_LOCKS_EXCLUDED(WritersMutex());
  absl::Status LogLocked(const Call& call, const Reading& reading, std::string_view record,
                         spool::Weight weight, std::string_view reason = "")
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  absl::Status LogScalar(const Call& call, double value)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  absl::StatusOr<TagState*> StateOf(std::string_view tag)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void MaintainIfDue(double now_unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // These are in writer_findings.cc.
  void Observe(TagState& state, std::string_view tag, const Reading& reading, int64_t step,
               double unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void Track(TagState& state, Harm harm, const Point& point, const Reading& reading)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void Release(const SkipGate::Held& held, bool skipped) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void ReleaseHeld(double before_unix_seconds, bool skipped)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void SettleTags() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  absl::Status TakeStop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void Report(const Point& point, const Finding& finding)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  bool Append(std::string_view record, spool::Weight weight)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Leaves a gap in place of a summary that cannot be stored.
  void Refuse(const Point& point, std::string_view reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Counts a dropped record, and warns if the cause is a new one.
  void Drop(std::string_view cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  void WarnOnce(const std::string& warning) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Makes sure of a stream and a helper, and prints notices. Runs a few times a second at most.
  void Maintain(double now_unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  bool EndStream(std::string_view exit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;
  bool CollidesWith(const StreamHeader& header) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;
  void ForgetStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex()) override;

  const std::string log_dir_;
  const bool has_address_;
  const int64_t rank_;
  Destination destination_ ABSL_GUARDED_BY(WritersMutex());
  bool open_ ABSL_GUARDED_BY(WritersMutex()) = false;
  // Null while closed, while no spool works, and in a forked child that has not logged.
  std::shared_ptr<OpenStream> stream_ ABSL_GUARDED_BY(WritersMutex());
  // The stream that Close() ended, until it is delivered.
  std::weak_ptr<OpenStream> closed_stream_ ABSL_GUARDED_BY(WritersMutex());
  // Keeps a forked child in its parent's job.
  std::shared_ptr<JobLink> inherited_link_ ABSL_GUARDED_BY(WritersMutex());
  std::string no_stream_cause_ ABSL_GUARDED_BY(WritersMutex());
  std::optional<int64_t> pending_purge_step_ ABSL_GUARDED_BY(WritersMutex());
  double maintained_unix_seconds_ ABSL_GUARDED_BY(WritersMutex()) = 0;

  absl::flat_hash_map<std::string, std::unique_ptr<WriterCore>> subruns_
      ABSL_GUARDED_BY(WritersMutex());

  absl::flat_hash_map<std::string, TagState> tags_ ABSL_GUARDED_BY(WritersMutex());
  // Stands in for all tags beyond the limit, so that they can still raise an alert.
  TagState surplus_tags_ ABSL_GUARDED_BY(WritersMutex());
  FindingTracker tracker_ ABSL_GUARDED_BY(WritersMutex());
  SkipGate gate_ ABSL_GUARDED_BY(WritersMutex());

  uint64_t dropped_ ABSL_GUARDED_BY(WritersMutex()) = 0;
  std::string drop_cause_ ABSL_GUARDED_BY(WritersMutex());
  bool told_of_timeout_ ABSL_GUARDED_BY(WritersMutex()) = false;
  std::set<std::string> warnings_ ABSL_GUARDED_BY(WritersMutex());
};

}  // namespace summaryd
