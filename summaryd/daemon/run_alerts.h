#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "summaryd/daemon/incident_desk.h"
#include "summaryd/daemon/stream_roster.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// Follows one run's streams, and passes what happens to them on to the desks that judge their jobs.
// Use only on the run's strand.
class RunAlerts final : private IncidentDesk::Owner {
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

  // The main desk comes first.
  using Desks = absl::InlinedVector<IncidentDesk*, 2>;

  // `label` names the run in the status and the log.
  RunAlerts(Owner& owner, DaemonContext& context, RunLocation& base, std::string label);

  // A stream may be connected more than once, while an old call has yet to notice its end.
  // Returns what is wrong with the job's own config, if anything.
  // A client of Write `ends_when_idle`, and so is never lost.
  std::string Connect(const v1::StreamHeader& stream, bool ends_when_idle = false);
  // Has the job judged by its own config as well. Call it before Connect(). Returns the relay for
  // the job's messages, or null if that config adds nothing to the daemon's.
  std::shared_ptr<Relay> UseOwnConfig(uint64_t job_id, const Config& own);
  // A stream that an earlier daemon had. It is lost unless it returns in time.
  void Expect(const v1::OpenStream& stream);
  // With `silent_at_step`, its call broke off: unless it has exited or returns in time, it is lost.
  void Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step);

  // The job must have connected.
  Desks DesksOf(uint64_t job_id);

  // These two return the incidents that have news.
  // A finding or an exit.
  std::vector<const v1::Incident*> Judge(const v1::StreamHeader& stream, const v1::Record& record);
  // The stream has logged something. `tags` may be empty unless QuietIncidents::NeedsTags().
  std::vector<const v1::Incident*> NoteActivity(const v1::StreamHeader& stream, int64_t step,
                                                const QuietIncidents::Tags& tags);
  // The stream's exit was judged in an earlier call.
  void NoteStoredExit(const v1::StreamHeader& stream);
  // After the last of the stream's data.
  void Finish(const v1::StreamHeader& stream);
  // For a stream with that normal exit, once all its data is in.
  void TellOfFinish(const v1::StreamHeader& stream, const v1::Record& exit,
                    std::span<const v1::Incident::Tensor> last_scalars);

  // The incidents that the stream's job opens from now on are recorded, and nobody is told of them.
  void HoldAsHistory(const v1::StreamHeader& stream) {
    main_.book().ledger().HoldAsHistory(stream.job_id());
  }
  // Ends HoldAsHistory(), and notifies of the incidents that still fire.
  void Release(const v1::StreamHeader& stream);

  // The methods below are those of IncidentDesk and Outbox, for both desks.
  absl::Status Commit();
  bool has_changes() const { return main_.has_changes() || own_.has_changes(); }
  bool AllTried(uint64_t job_id) const {
    return main_.outbox().AllTried(job_id) && own_.outbox().AllTried(job_id);
  }
  bool HoldsUpCall(uint64_t job_id) const {
    return main_.outbox().HoldsUpCall(job_id) || own_.outbox().HoldsUpCall(job_id);
  }
  std::string WaitingMessage(uint64_t job_id) const {
    return main_.WaitingMessage(job_id) + own_.WaitingMessage(job_id);  // One of them is empty.
  }
  uint64_t messages_tried() const {
    return main_.outbox().first_tries() + own_.outbox().first_tries();
  }
  bool IsIdle() const { return main_.outbox().IsIdle() && own_.outbox().IsIdle(); }
  void RetrySoon(uint64_t job_id) {
    main_.RetrySoon(job_id);
    own_.RetrySoon(job_id);
  }
  void ResumeDeliveries();
  void OnNewConfig();
  void Drain();

  // Whether the job's incidents are journalled and their notifications tried. Until then its
  // findings must stay in the spool, so that a restart finishes the work.
  bool Settled(uint64_t job_id) const { return !has_changes() && AllTried(job_id); }

  std::optional<v1::Stop> StopFor(const v1::StreamHeader& stream);

 private:
  bool OnGone(const v1::StreamHeader& stream, int64_t step, bool ends_when_idle);
  // With `again`, it takes in what other daemons have written since.
  void LoadJournal(bool again = false);
  void WatchForQuiet();

  std::function<void(Duration, Task)> Scheduler() override;
  void Notify(uint64_t job_id, const std::string& key, const std::string& text) override;

  Owner* owner_;
  DaemonContext* context_;
  RunLocation* base_;
  std::string label_;

  StreamRoster streams_;
  std::map<uint64_t, int64_t> job_steps_;
  IncidentDesk main_;
  IncidentDesk own_;
  bool journal_loaded_ = false;
  bool quiet_timer_set_ = false;
};

}  // namespace summaryd
