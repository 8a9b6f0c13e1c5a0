#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/daemon/context.h"
#include "summaryd/daemon/run_alerts.h"
#include "summaryd/store/run_folders.h"

namespace summaryd {

// What a run needs of the client sessions that write to it. Calls come on the run's strand.
class Session {
 public:
  virtual ~Session() = default;
  // As RunAlerts::Owner::TellSessions().
  virtual void OnAlertProgress(uint64_t job_id, const std::optional<v1::Notice>& notice) = 0;
  // The daemon is stopping: sync, answer and let go.
  virtual void Drain() = 0;
};

// One run in a daemon: its folders and its incidents. All but strand(), label(), location() and
// context() must be used on its strand, so none of it needs a lock. Sessions and pending work keep
// it alive.
class Run final : private RunAlerts::Owner, public std::enable_shared_from_this<Run> {
 public:
  // `label` names the run in the status and the log.
  Run(DaemonContext& context, const Location& base, std::string label);

  Strand& strand() const { return *strand_; }
  const std::string& label() const { return label_; }
  DaemonContext& context() const { return *context_; }
  Location location() { return location_.Get(); }
  RunFolders& folders() { return folders_; }
  RunAlerts& alerts() { return alerts_; }

  // Sessions by a key of their own choice. The run does not keep them alive.
  void AddSession(const std::string& key, const std::shared_ptr<Session>& session) {
    sessions_[key] = session;
  }
  void RemoveSession(const std::string& key) { sessions_.erase(key); }
  std::shared_ptr<Session> FindSession(const std::string& key) const;

  // Reports the failure, and keeps the run in memory until its clients are back. Its incidents and
  // the failed sync may not be recorded on the disk.
  void NoteStoreFailure(const absl::Status& status);

  void Drain();
  // For when the daemon's threads have stopped.
  void DropPendingWork() { strand_->Clear(); }

 private:
  std::function<void(Duration, Task)> Timer() override;
  void TellSessions(uint64_t job_id, const std::optional<v1::Notice>& notice) override;
  std::vector<std::shared_ptr<Session>> Sessions() const;

  DaemonContext* context_;
  std::string label_;
  std::shared_ptr<Strand> strand_;
  RunLocation location_;
  RunFolders folders_;
  std::map<std::string, std::weak_ptr<Session>> sessions_;
  RunAlerts alerts_;
};

}  // namespace summaryd
