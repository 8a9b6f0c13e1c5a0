#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/daemon/context.h"
#include "summaryd/daemon/stderr_follow_ups.h"
#include "summaryd/notify/outbox.h"
#include "summaryd/notify/relay.h"
#include "summaryd/store/run_location.h"

namespace summaryd {

// Takes one run's incidents under one kind of config from their book to their journal and their
// receivers. It has the clock and the disk that the IncidentBook lacks.
//
// A run has a main desk, for the daemon's config. Under `serve` it has a second one for the jobs
// that bring a config of their own. Such a job is judged at both, so neither config can change what
// the other tells. Use only on the run's strand.
class IncidentDesk final : private Outbox::Host {
 public:
  // What a desk needs of its run.
  class Owner {
   public:
    virtual ~Owner() = default;
    // As Outbox::Host::Scheduler(). Every desk is committed after the task.
    virtual std::function<void(Duration, Task)> Scheduler() = 0;
    virtual void Notify(uint64_t job_id, const std::string& key, const std::string& text) = 0;
  };

  // `label` names the run in the status and the log. `main` is null for the main desk.
  IncidentDesk(Owner& owner, DaemonContext& context, RunLocation& base, std::string label,
               const IncidentDesk* main);

  // Takes in the incidents of the jobs that it does not have yet.
  void Load(const JournalReader& journals);

  // Has the desk judge the job by the daemon's config of that key.
  void AddJob(uint64_t job_id, const std::string& policy_key = "");
  // Has the desk judge the job by its own config. Returns the relay that its messages take.
  std::shared_ptr<Relay> AddJob(uint64_t job_id, const Config& own);
  bool HasJob(uint64_t job_id) const { return jobs_.contains(job_id); }
  // The job must have been added. The result is the same object until the config changes.
  std::shared_ptr<const Policy> ConfigOf(uint64_t job_id) const;

  // A stream of a job that was added has connected.
  void Connect(const v1::StreamHeader& stream, QuietIncidents::Time now);
  // A stream has ended, so messages need not wait for more from it.
  void NoteStreamEnd() { a_stream_has_ended_ = true; }

  // The caller passes whatever news it gets from the book to Announce(), which returns it.
  IncidentBook& book() { return book_; }
  const v1::Incident* Announce(const v1::Incident* news);
  const v1::Incident* Announce(const IncidentBook::News& news);

  // Sends what is due, and journals what has changed. A journal that cannot be written stops no
  // notification, and is tried again.
  absl::Status Commit();
  bool has_changes() const { return !book_.index().changed().empty(); }

  const Outbox& outbox() const { return outbox_; }
  // Says which message has yet to leave from the job's host, once the job has no stream left.
  std::string WaitingMessage(uint64_t job_id) const;
  // Lines for the stderr of one of the job's writers.
  std::vector<v1::Notice> TakeFollowUps(uint64_t job_id) { return follow_ups_.Take(job_id); }

  // These four take effect at the next Commit().
  // A helper has come back for the job's waiting messages.
  void RetrySoon(uint64_t job_id) {
    if (leaves_from_job()) outbox_.RetrySoon(job_id);
  }
  // Takes up the messages that an earlier daemon had yet to deliver.
  void ResumeDeliveries();
  void OnNewConfig();
  // The daemon is stopping, so no message waits for its group any longer.
  void Drain() { outbox_.IncludeActive(); }

 private:
  struct Job {
    std::string policy_key;
    std::shared_ptr<const Policy> own_policy;  // This and `relay` are null at the main desk.
    std::shared_ptr<Relay> relay;
    bool has_ranks = false;
  };

  // The main desk's incident of the same record, if this is the second desk.
  const v1::Incident* TwinOf(const v1::Incident& incident) const;
  v1::Incident* WithId(uint64_t job_id, const std::string& id) const;
  void ReviewFollowUps();

  std::shared_ptr<const Policy> PolicyOf(uint64_t job_id) const override;
  bool HasRanks(uint64_t job_id) const override;
  std::string Link(const Config& config, const std::string& id) const override;
  std::string ExplainFlags() const override;
  std::vector<v1::Silence> Silences() const override;
  bool leaves_from_job() const override { return main_ != nullptr || context_->options.embedded(); }
  bool IsToldElsewhere(const v1::Incident& incident, const Receiver& receiver) const override;
  bool draining() const override { return context_->draining; }
  void Warn(uint64_t job_id, const std::string& key, const std::string& text) override;
  std::function<void(Duration, Task)> Scheduler() override { return owner_->Scheduler(); }

  Owner* owner_;
  DaemonContext* context_;
  RunLocation* base_;
  std::string label_;
  const IncidentDesk* main_;

  // The jobs that this desk notifies for. The journals may also hold those of another live daemon.
  std::map<uint64_t, Job> jobs_;

  IncidentBook book_;
  // The severity with which the status board has counted each incident.
  std::map<std::string, Severity> counted_;
  JournalWriter journal_;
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
