#include "summaryd/daemon/status_board.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr size_t kMaxRuns = 10'000;

}  // namespace

v1::RunStatus& StatusBoard::Entry(const std::string& run) {
  if (runs_.size() >= kMaxRuns && !runs_.contains(run)) {
    const auto idle = std::ranges::find_if(
        runs_, [](const auto& entry) { return entry.second.open_streams() == 0; });
    if (idle != runs_.end()) runs_.erase(idle);
  }
  return runs_[run];
}

void StatusBoard::Count(const std::string& run, const Change& change) {
  const MutexLock lock(mutex_);
  v1::RunStatus& status = Entry(run);
  status.set_open_streams(status.open_streams() + change.open_streams);
  status.set_backlog(status.backlog() + change.backlog);
  status.set_written(status.written() + change.written);
  status.set_dropped(status.dropped() + change.dropped);
  status.set_refused(status.refused() + change.refused);
  Change& total = totals_.records;
  total.open_streams += change.open_streams;
  total.backlog += change.backlog;
  total.written += change.written;
  total.dropped += change.dropped;
  total.refused += change.refused;
}

void StatusBoard::NoteDiskError(const std::string& run, const std::string& error) {
  NoteError(run, error);
  const MutexLock lock(mutex_);
  ++totals_.disk_errors;
}

void StatusBoard::NoteRefusedCall(const std::string& error) {
  NoteError("", error);
  const MutexLock lock(mutex_);
  ++totals_.refused_calls;
}

void StatusBoard::CountIncident(const v1::Incident& incident) {
  const MutexLock lock(mutex_);
  ++totals_.incidents[{incident.reason(), incident.severity()}];
}

StatusBoard::Totals StatusBoard::totals() const {
  const MutexLock lock(mutex_);
  return totals_;
}

void StatusBoard::NoteError(const std::string& run, const std::string& error) {
  const std::string text = Printable(error, 1000);
  const std::string line = run.empty() ? text : "run " + Quoted(run) + ": " + text;
  {
    const MutexLock lock(mutex_);
    const bool repeated = line == last_error_ || (!run.empty() && Entry(run).last_error() == text);
    last_error_ = line;
    if (!run.empty()) Entry(run).set_last_error(text);
    if (repeated) return;
  }
  spdlog::error("{}", line);
}

v1::GetStatusResponse StatusBoard::Snapshot() const {
  v1::GetStatusResponse response;
  response.set_version(SUMMARYD_VERSION);
  const MutexLock lock(mutex_);
  response.set_last_error(last_error_);
  for (const auto& [name, status] : runs_) {
    *response.add_runs() = status;
    response.mutable_runs()->rbegin()->set_run(RepairUtf8(name));
  }
  return response;
}

}  // namespace summaryd
