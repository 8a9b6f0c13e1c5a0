#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/ingest/context.h"
#include "summaryd/store/run_folders.h"

namespace summaryd {

// What a run needs of the client sessions that write to it. Calls come on the run's strand.
class Session {
 public:
  virtual ~Session() = default;
  // Run::AlertsSettled() may have changed. `notice`, if set, is for the writers of `job_id`.
  virtual void OnAlertProgress(uint64_t job_id, const std::optional<v1::Notice>& notice) = 0;
  // The daemon is stopping: sync, answer and let go.
  virtual void Drain() = 0;
};

// One run in a daemon: its folders and its incidents. All but strand(), label() and context() must
// be used on its strand, so none of it needs a lock. Sessions and pending work keep it alive.
class Run : public std::enable_shared_from_this<Run> {
 public:
  // `label` names the run in the status and the log.
  Run(DaemonContext& context, const Location& base, std::string label);

  Strand& strand() const { return *strand_; }
  const std::string& label() const { return label_; }
  DaemonContext& context() const { return *context_; }
  RunFolders& folders() { return folders_; }

  // Sessions by a key of their own choice. The run does not keep them alive.
  void AddSession(const std::string& key, const std::shared_ptr<Session>& session) {
    sessions_[key] = session;
  }
  void RemoveSession(const std::string& key) { sessions_.erase(key); }
  std::shared_ptr<Session> FindSession(const std::string& key) const;

  // A stream may be connected more than once, while an old call has yet to notice its end.
  void Connect(const v1::StreamHeader& stream);
  // With `silent_at_step`, its call broke off: unless it has exited or returns in time, it is lost.
  void Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step);

  // Takes a finding or an exit. Returns the incident if that is news, as IncidentBook::Apply().
  const v1::Incident* Judge(const v1::StreamHeader& stream, const v1::Record& record);
  // Journals what has changed, and schedules the notifications. A journal that cannot be written
  // stops none of them, and is tried again.
  absl::Status CommitIncidents();
  // Whether the job's incidents are journalled and their notifications tried. Until then its
  // findings must stay in the spool, so that a restart finishes the work.
  bool AlertsSettled(uint64_t job_id) const;

  // Reports it, and keeps the run until its clients are back: what it knows of its incidents and
  // of a failed sync may be nowhere on the disk.
  void NoteStoreFailure(const absl::Status& status);

  // Takes up the posts that an earlier daemon was still retrying.
  void ResumeRetries();

  void Drain();
  // For when the daemon's threads have stopped.
  void DropPendingWork() {
    strand_->Clear();
    outbox_->Clear();
  }
  bool Quiet(bool or_retrying) const { return outbox_->Quiet(or_retrying); }

 private:
  struct Presence {
    int connections = 0;
    bool exited = false;
    uint64_t departure = 0;  // Tells one absence from the next.
  };

  void LoadJournal();
  absl::Status WriteJournal();
  void OnTried(const v1::Incident& sent, const absl::Status& result, bool settled);
  void TellSessions(uint64_t job_id, const std::optional<v1::Notice>& notice);
  std::vector<std::shared_ptr<Session>> Sessions() const;

  DaemonContext* context_;
  Location base_;
  std::string label_;
  std::shared_ptr<Strand> strand_;
  RunFolders folders_;
  std::map<std::string, std::weak_ptr<Session>> sessions_;
  std::map<uint64_t, Presence> streams_;
  uint64_t departures_ = 0;

  IncidentBook book_;
  JournalWriter journal_;
  bool journal_loaded_ = false;
  bool journal_retry_scheduled_ = false;
  std::shared_ptr<Outbox> outbox_;
  // By job. The journals may hold another live daemon's incidents, which are for it to post.
  std::map<uint64_t, std::string> webhooks_;
};

}  // namespace summaryd
