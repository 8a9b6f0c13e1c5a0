#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/daemon/context.h"
#include "summaryd/store/run_location.h"

namespace summaryd {

// Keeps track of one run's streams: which are connected, which have exited, and which went away and
// may return. It saves what a restarted daemon needs to miss them. Use only on the run's strand.
class StreamRoster {
 public:
  // Runs a task on the strand after a delay.
  using Schedule = std::function<void(Duration, Task)>;
  // Called for a stream that has not returned in time. Returns whether that has been journalled.
  using OnGone =
      std::function<bool(const v1::StreamHeader& stream, int64_t step, bool ends_when_idle)>;

  // `label` names the run's folder where `base` has no relative path.
  StreamRoster(DaemonContext& context, RunLocation& base, std::string label, Schedule schedule,
               OnGone on_gone)
      : context_(&context),
        base_(&base),
        label_(std::move(label)),
        schedule_(std::move(schedule)),
        on_gone_(std::move(on_gone)) {}

  // These three are as in RunAlerts. `job_step` is the latest step of the stream's job.
  void Connect(const v1::StreamHeader& stream, bool ends_when_idle, int64_t job_step);
  void Expect(const v1::OpenStream& stream);
  // Returns whether that was the stream's last connection.
  bool Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step,
                  int64_t job_step);

  void NoteStep(uint64_t stream_id, int64_t step) { Save(streams_[stream_id], step); }
  void NoteExit(uint64_t stream_id);
  bool HasExited(uint64_t stream_id) const;
  // The streams that are connected and have not exited.
  std::vector<const v1::StreamHeader*> Running() const;

 private:
  struct Presence {
    v1::StreamHeader header;
    int connections = 0;
    bool exited = false;
    uint64_t departure = 0;  // A number for each disconnection, so that a stale timer is ignored.
    bool ends_when_idle = false;
    // What Save() last saved, and when it is worth saving a newer step.
    std::string saved_folder;
    Instant save_step_at;
  };

  // Saves what a restarted daemon needs to know of the stream.
  void Save(Presence& presence, int64_t step);
  void AwaitReturn(Presence& presence, int64_t step);

  DaemonContext* context_;
  RunLocation* base_;
  std::string label_;
  Schedule schedule_;
  OnGone on_gone_;
  std::map<uint64_t, Presence> streams_;
  uint64_t departures_ = 0;
};

// The file in which a job with no address keeps the path of a folder that was renamed.
std::string RenamedFolderFile(const v1::StreamHeader& stream);

}  // namespace summaryd
