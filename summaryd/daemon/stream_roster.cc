#include "summaryd/daemon/stream_roster.h"

#include "runtime/base/checksum.h"
#include "summaryd/events/records.h"

namespace summaryd {
namespace {

constexpr Duration kSaveStepInterval = std::chrono::seconds(10);

}  // namespace

std::string RenamedFolderFile(const v1::StreamHeader& stream) {
  return stream.spool_folder() + "/renamed-" + Hex(stream.attempt_id());
}

void StreamRoster::Connect(const v1::StreamHeader& stream, bool ends_when_idle, int64_t job_step) {
  Presence& presence = streams_[stream.stream_id()];
  presence.header = stream;
  presence.ends_when_idle = ends_when_idle;
  ++presence.connections;
  presence.save_step_at = {};
  Save(presence, job_step);
  presence.save_step_at = {};  // Its first step is worth saving too.
}

void StreamRoster::Expect(const v1::OpenStream& stream) {
  const auto [place, is_new] = streams_.try_emplace(stream.header().stream_id());
  if (!is_new) return;
  place->second.header = stream.header();
  place->second.ends_when_idle = stream.ends_when_idle();
  AwaitReturn(place->second, stream.step());
}

bool StreamRoster::Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step,
                              int64_t job_step) {
  Presence& presence = streams_[stream.stream_id()];
  if (--presence.connections > 0) return false;
  presence.save_step_at = {};
  Save(presence, silent_at_step.value_or(job_step));
  // The embedded daemon is on the job's own host, so it never reports that host as lost.
  const bool may_return = (silent_at_step || presence.ends_when_idle) && !presence.exited &&
                          !context_->options.embedded();
  if (may_return) {
    presence.header = stream;
    AwaitReturn(presence, silent_at_step.value_or(0));
  } else {
    streams_.erase(stream.stream_id());
  }
  return true;
}

void StreamRoster::NoteExit(uint64_t stream_id) {
  streams_[stream_id].exited = true;
  if (context_->open_streams) context_->open_streams->Remove(stream_id);
}

bool StreamRoster::HasExited(uint64_t stream_id) const {
  const auto found = streams_.find(stream_id);
  return found != streams_.end() && found->second.exited;
}

std::vector<const v1::StreamHeader*> StreamRoster::Running() const {
  std::vector<const v1::StreamHeader*> running;
  for (const auto& [id, presence] : streams_) {
    if (presence.connections != 0 && !presence.exited) running.push_back(&presence.header);
  }
  return running;
}

void StreamRoster::Save(Presence& presence, int64_t step) {
  const v1::StreamHeader& header = presence.header;
  const Location folder = base_->Get();
  const bool is_new_folder = std::exchange(presence.saved_folder, folder.path()) != folder.path();
  if (is_new_folder && !header.spool_folder().empty() && folder.path() != header.log_dir())
    WritePrivateFile(RenamedFolderFile(header), folder.path()).IgnoreError();
  if (!context_->open_streams || presence.exited ||
      (!is_new_folder && Now() < presence.save_step_at))
    return;
  presence.save_step_at = Now() + kSaveStepInterval;
  v1::OpenStream open;
  *open.mutable_header() = header;
  KeepPublicFields(*open.mutable_header());
  open.set_folder(folder.relative.empty() ? label_ : folder.relative);
  open.set_step(step);
  open.set_ends_when_idle(presence.ends_when_idle);
  context_->open_streams->Save(std::move(open));
}

void StreamRoster::AwaitReturn(Presence& presence, int64_t step) {
  presence.departure = ++departures_;
  const auto give_up = [this, id = presence.header.stream_id(), step, departure = departures_] {
    const auto found = streams_.find(id);
    if (found == streams_.end() || found->second.connections > 0 ||
        found->second.departure != departure) {
      return;
    }
    const Presence gone = std::move(streams_.extract(found).mapped());
    if (context_->open_streams && context_->open_streams->HasMoved(id)) return;
    // The journal comes first, so that a kill in between loses nothing.
    if (on_gone_(gone.header, step, gone.ends_when_idle) && context_->open_streams)
      context_->open_streams->Remove(id);
  };
  const DaemonOptions& options = context_->options;
  schedule_(presence.ends_when_idle ? options.write_idle_time : options.lost_after, give_up);
}

}  // namespace summaryd
