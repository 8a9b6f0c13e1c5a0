#include "summaryd/daemon/run.h"

#include "runtime/base/status.h"

namespace summaryd {
namespace {

// Well above a Shipper's longest backoff.
constexpr Duration kReturnTime = std::chrono::seconds(30);

}  // namespace

Run::Run(DaemonContext& context, const Location& base, std::string label)
    : context_(&context),
      label_(std::move(label)),
      strand_(std::make_shared<Strand>(context.workers)),
      location_(base),
      folders_(*context.options.disk, location_),
      alerts_(*this, context, location_, label_) {}

std::shared_ptr<Session> Run::FindSession(const std::string& key) const {
  const auto found = sessions_.find(key);
  return found == sessions_.end() ? nullptr : found->second.lock();
}

void Run::NoteStoreFailure(const absl::Status& status) {
  context_->board.NoteDiskError(label_, MessageOf(status));
  strand_->PostAfter(kReturnTime, [self = shared_from_this()] {});
}

std::function<void(Duration, Task)> Run::Timer() {
  return [self = shared_from_this()](Duration delay, const Task& task) {
    const Task held = [self, task] { task(); };
    // Only Post() keeps tasks in order.
    delay > Duration() ? self->strand_->PostAfter(delay, held) : self->strand_->Post(held);
  };
}

void Run::TellSessions(uint64_t job_id, const std::optional<v1::Notice>& notice) {
  for (const std::shared_ptr<Session>& session : Sessions())
    session->OnAlertProgress(job_id, notice);
}

void Run::Drain() {
  for (const std::shared_ptr<Session>& session : Sessions()) session->Drain();
  alerts_.Drain();
}

// A copy, since a session may remove itself when it is called.
std::vector<std::shared_ptr<Session>> Run::Sessions() const {
  std::vector<std::shared_ptr<Session>> sessions;
  for (const auto& [key, weak] : sessions_) {
    if (std::shared_ptr<Session> session = weak.lock()) sessions.push_back(std::move(session));
  }
  return sessions;
}

}  // namespace summaryd
