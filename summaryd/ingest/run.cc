#include "summaryd/ingest/run.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "runtime/base/status.h"
#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

constexpr Duration kJournalRetry = std::chrono::seconds(1);
// Well above a Shipper's longest backoff.
constexpr Duration kReturnTime = std::chrono::seconds(30);

const v1::Incident* Log(const v1::Incident* news) {
  if (news != nullptr) {
    const bool resolved = news->state() == v1::Incident::STATE_RESOLVED;
    spdlog::log(resolved ? spdlog::level::info : spdlog::level::warn, "{}", AlertLine(*news));
  }
  return news;
}

}  // namespace

Run::Run(DaemonContext& context, const Location& base, std::string label)
    : context_(&context),
      base_(base),
      label_(std::move(label)),
      strand_(std::make_shared<Strand>(context.workers)),
      folders_(*context.options.disk, base),
      journal_(*context.options.disk, base),
      outbox_(std::make_shared<Outbox>(context.options.notifications, strand_, context.posters)) {}

std::shared_ptr<Session> Run::FindSession(const std::string& key) const {
  const auto found = sessions_.find(key);
  return found == sessions_.end() ? nullptr : found->second.lock();
}

void Run::LoadJournal() {
  if (std::exchange(journal_loaded_, true)) return;
  JournalReader reader;
  reader.ReadFolder(*context_->options.disk, base_);
  for (const std::string& problem : reader.problems()) context_->board.NoteError(label_, problem);
  book_.Load(reader.Incidents());
}

void Run::ResumeRetries() {
  LoadJournal();
  for (const v1::Incident& incident : book_.incidents()) {
    if (incident.post_failed()) webhooks_[incident.job_id()] = context_->options.webhook;
  }
  CommitIncidents().IgnoreError();
}

void Run::NoteStoreFailure(const absl::Status& status) {
  context_->board.NoteError(label_, MessageOf(status));
  strand_->PostAfter(kReturnTime, [self = shared_from_this()] {});
}

void Run::Connect(const v1::StreamHeader& stream) {
  const DaemonOptions& options = context_->options;
  LoadJournal();
  const std::string& webhook = options.embedded() ? stream.webhook() : options.webhook;
  if (!webhook.empty()) webhooks_[stream.job_id()] = webhook;
  ++streams_[stream.stream_id()].connections;
  Log(book_.Connect(stream));
  CommitIncidents().IgnoreError();
}

void Run::Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step) {
  Presence& presence = streams_[stream.stream_id()];
  if (--presence.connections > 0) return;
  book_.Disconnect(stream.stream_id());
  // The embedded daemon shares its host with the job, so there is no silence for it to report.
  if (!silent_at_step || presence.exited || context_->options.embedded()) {
    streams_.erase(stream.stream_id());
    return;
  }
  presence.departure = ++departures_;
  strand_->PostAfter(
      context_->options.lost_after,
      [self = shared_from_this(), stream, step = *silent_at_step, departure = departures_] {
        const auto found = self->streams_.find(stream.stream_id());
        if (found == self->streams_.end() || found->second.connections > 0 ||
            found->second.departure != departure) {
          return;
        }
        self->streams_.erase(found);
        Log(self->book_.Lose(stream, step, UnixSeconds()));
        self->CommitIncidents().IgnoreError();
      });
}

const v1::Incident* Run::Judge(const v1::StreamHeader& stream, const v1::Record& record) {
  if (record.has_exit()) streams_[stream.stream_id()].exited = true;
  const IncidentBook::News news = book_.Apply(stream, record);
  return news.replayed ? news.incident : Log(news.incident);
}

absl::Status Run::CommitIncidents() {
  const auto on_tried = [self = shared_from_this()](const auto&... outcome) {
    self->OnTried(outcome...);
  };
  for (const v1::Incident& incident : book_.incidents()) {
    const auto webhook = webhooks_.find(incident.job_id());
    if (webhook != webhooks_.end()) outbox_->Offer(incident, webhook->second, on_tried);
  }
  absl::Status status = WriteJournal();
  if (status.ok()) return status;
  context_->board.NoteError(label_, "the incident journal: " + MessageOf(status));
  if (!std::exchange(journal_retry_scheduled_, true)) {
    strand_->PostAfter(kJournalRetry, [self = shared_from_this()] {
      self->journal_retry_scheduled_ = false;
      if (self->CommitIncidents().ok()) self->TellSessions(0, std::nullopt);
    });
  }
  return status;
}

absl::Status Run::WriteJournal() {
  if (journal_.WasDeleted()) {
    // Whoever deleted the run meant its past, but what still fires is its present.
    book_.Repeat([](const v1::Incident& incident) {
      return incident.state() == v1::Incident::STATE_FIRING;
    });
  }
  if (!book_.has_changes()) return absl::OkStatus();
  const std::vector<v1::Incident> changes = book_.TakeChanges();
  absl::Status status = journal_.Append(changes);
  if (!status.ok()) {
    book_.Repeat([&](const v1::Incident& incident) {
      return std::ranges::find(changes, incident.id(), &v1::Incident::id) != changes.end();
    });
  }
  return status;
}

void Run::OnTried(const v1::Incident& sent, const absl::Status& result, bool settled) {
  std::optional<v1::Notice> notice;
  if (!result.ok()) {
    const std::string text =
        absl::StrFormat("incident %s did not reach the webhook: %s%s", sent.id(), result.message(),
                        settled ? "" : "; will retry");
    context_->board.NoteError(label_, text);
    notice.emplace().set_key("webhook " + sent.id());
    notice->set_text("warning: " + text);
  }
  book_.NotePost(sent, settled);
  CommitIncidents().IgnoreError();
  TellSessions(sent.job_id(), notice);
}

bool Run::AlertsSettled(uint64_t job_id) const {
  return !book_.has_changes() && outbox_->AllTried(job_id);
}

void Run::TellSessions(uint64_t job_id, const std::optional<v1::Notice>& notice) {
  for (const std::shared_ptr<Session>& session : Sessions())
    session->OnAlertProgress(job_id, notice);
}

void Run::Drain() {
  for (const std::shared_ptr<Session>& session : Sessions()) session->Drain();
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
