#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "runtime/spool/preemption.h"
#include "runtime/wire/encode.h"
#include "runtime/writer/alert_wait.h"
#include "runtime/writer/destination.h"
#include "runtime/writer/open_stream.h"

namespace summaryd {

struct StopRequest {
  std::string incident;
  std::string text;
};
// Takes the message of an Aborted status.
StopRequest ParseStop(const std::string& message);

// One writer's way into the spool. It keeps a stream going, appends records to it, and accounts
// for the records that it has to drop. WritersMutex() guards it.
class Outlet {
 public:
  explicit Outlet(Destination destination) : destination_(std::move(destination)) {}

  const Destination& destination() const { return destination_; }
  bool is_open() const { return open_; }
  // Null while closed, while no spool works, and in a forked child that has not logged.
  const std::shared_ptr<OpenStream>& stream() const { return stream_; }
  // The stream that Close() ended, until it is delivered.
  std::shared_ptr<OpenStream> closed_stream() const { return closed_stream_.lock(); }

  // Starts a stream if there is none, or if someone deleted a file that the present one needs.
  void EnsureStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Makes sure of a stream and a helper, and prints notices.
  void Maintain(double now_unix_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  bool IsMaintenanceDue(double now_unix_seconds) const {
    // The absolute value keeps this going when the clock is set back.
    return std::abs(now_unix_seconds - maintained_unix_seconds_) > kMaintenanceSeconds;
  }
  void MakeMaintenanceDue() { maintained_unix_seconds_ = 0; }
  // The next Maintain() that has a stream appends the purge.
  void RequestPurge(std::optional<int64_t> step) { pending_purge_step_ = step; }
  // Ends the stream with `exit`, a summaryd.v1.Exit, and says what was dropped.
  void Close(std::string_view exit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // In a forked child: the stream stays with the parent.
  void ForgetStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // `steps` belongs to a tag or to the watches, whose previous value came at `used_unix_seconds`.
  void NoteStep(int64_t step, spool::StepCounter& steps, double used_unix_seconds);
  // Drops the record if there is no room.
  bool Append(std::string_view record, spool::Weight weight)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Leaves a gap in place of a summary that cannot be stored.
  void Refuse(const Point& point, std::string_view reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Whether the spool lacks room for the record, and delivery is about to make some.
  bool MustWaitForRoom(size_t record_bytes, spool::Weight weight) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Returns Cancelled if `run_wait` interrupted the wait.
  absl::Status WaitForRoom(size_t record_bytes, spool::Weight weight)
      ABSL_LOCKS_EXCLUDED(WritersMutex());
  void AppendAfterWait(std::string_view record, spool::Weight weight)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // Drops the finding if there is no room.
  bool AppendFinding(const Point& point, const Finding& finding)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());
  // Whether a finding since the last AwaitAlerts() may be the first news of a cause.
  bool has_new_cause() const { return urgency_ != Urgency::kNone; }
  // Waits for the alerts of those findings, as far as the process's budget allows. Findings must
  // not be held. Returns Cancelled if `run_wait` interrupted the wait.
  absl::Status AwaitAlerts() ABSL_LOCKS_EXCLUDED(WritersMutex());

  // Has the Shipper leave the findings in the spool until that time, or until they are released.
  void HoldFindings(double until_unix_seconds) const;
  void ReleaseFindings() const;

  // Returns Aborted if a rule asks the job to end, and the process has not been told yet.
  absl::Status TakeStop() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(WritersMutex());

  // A minor warning gives way sooner, so that the others still get printed.
  void WarnOnce(const std::string& warning, bool is_minor = false);

 private:
  static constexpr double kMaintenanceSeconds = 0.05;

  // Counts a dropped record, and warns if the cause is a new one.
  void Drop(std::string_view cause);

  Destination destination_;
  bool open_ = false;
  std::shared_ptr<OpenStream> stream_;
  std::weak_ptr<OpenStream> closed_stream_;
  std::shared_ptr<JobLink> inherited_link_;  // Keeps a forked child in its parent's job.
  std::string no_stream_cause_;
  std::optional<int64_t> pending_purge_step_;
  double maintained_unix_seconds_ = 0;
  double first_step_unix_seconds_ = 0;

  CauseFilter causes_;
  Urgency urgency_ = Urgency::kNone;

  uint64_t dropped_ = 0;
  std::string drop_cause_;
  std::set<std::string> warnings_;
};

}  // namespace summaryd
