#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/daemon/context.h"
#include "summaryd/daemon/stderr_follow_ups.h"
#include "summaryd/daemon/stream_roster.h"
#include "summaryd/notify/outbox.h"
#include "summaryd/store/run_location.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// One run's incidents, from its streams to its journal and its receivers. It has the clock and the
// disk that the IncidentBook lacks. Use only on the run's strand.
class RunAlerts final : private Outbox::Host {
 public:
  // What RunAlerts needs of its run.
  class Owner {
   public:
    virtual ~Owner() = default;
    // Gives a function that any thread may call to run a task on the strand after a delay. It keeps
    // the run alive.
    virtual std::function<void(Duration, Task)> Timer() = 0;
    // Settled() or StopFor() may have changed. `notice`, if set, is for the writers of `job_id`.
    virtual void TellSessions(uint64_t job_id, const std::optional<v1::Notice>& notice) = 0;
  };

  // `label` names the run in the status and the log.
  RunAlerts(Owner& owner, DaemonContext& context, RunLocation& base, std::string label);

  // A stream may be connected more than once, while an old call has yet to notice its end.
  // Returns what is wrong with the job's own config, if anything.
  // A client of Write `ends_when_idle`, and so is never lost.
  std::string Connect(const v1::StreamHeader& stream, bool ends_when_idle = false);
  // A stream that an earlier daemon had. It is lost unless it returns in time.
  void Expect(const v1::OpenStream& stream);
  // With `silent_at_step`, its call broke off: unless it has exited or returns in time, it is lost.
  void Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step);

  // Each returns the incident if that is news, as the IncidentBook does.
  // A finding or an exit.
  const v1::Incident* Judge(const v1::StreamHeader& stream, const v1::Record& record);
  const v1::Incident* Judge(const v1::StreamHeader& stream, const Breach& breach, uint64_t sequence,
                            double unix_seconds);
  // The stream has logged something.
  const v1::Incident* NoteActivity(const v1::StreamHeader& stream, int64_t step);
  // After the last of the stream's data.
  void Finish(const v1::StreamHeader& stream);
  // For a stream with that normal exit, once all its data is in.
  void TellOfFinish(const v1::StreamHeader& stream, const v1::Record& exit,
                    std::span<const v1::Incident::Tensor> last_scalars);

  // The incidents that the stream's job opens from now on are recorded, and nobody is told of them.
  void HoldAsHistory(const v1::StreamHeader& stream) {
    book_.ledger().HoldAsHistory(stream.job_id());
  }
  // Ends HoldAsHistory(), and notifies of the incidents that still fire.
  void Release(const v1::StreamHeader& stream);

  // Sends what is due, and journals what has changed. A journal that cannot be written stops no
  // notification, and is tried again.
  absl::Status Commit();
  bool has_changes() const { return !book_.index().changed().empty(); }
  // The daemon is stopping, so no message waits for its group any longer.
  void Drain();
  // Whether the job's incidents are journalled and their notifications tried. Until then its
  // findings must stay in the spool, so that a restart finishes the work.
  bool Settled(uint64_t job_id) const;
  bool AllTried(uint64_t job_id) const { return outbox_.AllTried(job_id); }
  // Why the job can never be settled by this daemon. Empty if it can.
  std::string WhyBlocked(uint64_t job_id) const { return outbox_.WhyBlocked(job_id); }
  uint64_t messages_tried() const { return outbox_.first_tries(); }
  // Lines for the stderr of one of the job's writers.
  std::vector<v1::Notice> TakeFollowUps(uint64_t job_id) { return follow_ups_.Take(job_id); }

  std::optional<v1::Stop> StopFor(const v1::StreamHeader& stream);

  std::shared_ptr<const Policy> PolicyOf(uint64_t job_id) const override;
  // Null if no rule or incident is about the stream's values. `policy` must outlive it.
  std::unique_ptr<ValueMonitor> MonitorFor(const v1::StreamHeader& stream, const Policy& policy);

  // Takes up the messages that an earlier daemon had yet to deliver.
  void ResumeDeliveries();
  void OnNewConfig();
  bool IsIdle(bool or_retrying) const { return outbox_.IsIdle(or_retrying); }

 private:
  struct Job {
    std::string policy_key;
    Instant heard;
    int64_t step = 0;
    int quiet_spells = 0;
    bool has_ranks = false;
  };

  bool OnGone(const v1::StreamHeader& stream, int64_t step, bool ends_when_idle);
  void ReviewFollowUps();
  void LoadJournal();
  const v1::Incident* Announce(const v1::Incident* news);
  void WatchForQuiet();

  bool HasRanks(uint64_t job_id) const override;
  std::string Link(const Config& config, const std::string& id) const override;
  std::string ExplainFlags() const override;
  std::vector<v1::Silence> Silences() const override;
  bool embedded() const override { return context_->options.embedded(); }
  bool draining() const override { return context_->draining; }
  void Warn(uint64_t job_id, const std::string& key, const std::string& text) override;
  std::function<void(Duration, Task)> Scheduler() override;

  Owner* owner_;
  DaemonContext* context_;
  RunLocation* base_;
  std::string label_;
  StreamRoster streams_;
  // The jobs that this daemon notifies for. The journals may also hold those of another live
  // daemon.
  std::map<uint64_t, Job> jobs_;
  bool quiet_timer_set_ = false;

  IncidentBook book_;
  // The severity with which the status board has counted each incident.
  std::map<std::string, Severity> counted_;
  JournalWriter journal_;
  bool journal_loaded_ = false;
  bool journal_retry_scheduled_ = false;
  Outbox outbox_;
  StderrFollowUps follow_ups_;
  bool a_stream_has_ended_ = false;  // Since the last Commit().
  std::optional<double> follow_up_timer_;
};

// Whether a `serve` left a message about the incident, in the last week, for one of these
// receivers.
bool IsLeftFor(const Policy& served, const v1::Incident& incident);

}  // namespace summaryd
