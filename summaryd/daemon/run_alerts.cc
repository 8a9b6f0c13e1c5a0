#include "summaryd/daemon/run_alerts.h"

#include <algorithm>

#include "summaryd/alerts/render.h"
#include "summaryd/daemon/job_config.h"
#include "summaryd/notify/own_config.h"

namespace summaryd {
namespace {

using v1::Incident;

QuietIncidents::Time TimeNow() { return {.steady = Now(), .unix_seconds = UnixSeconds()}; }

// Whether the daemon's config does all that the job's does, as when one shell has started both.
bool Includes(const Config& served, const Config& own) {
  return own.rules == served.rules && std::ranges::all_of(own.receivers, [&](const Receiver& one) {
           return std::ranges::any_of(served.receivers, [&](const Receiver& other) {
             return DestinationOf(other) == one.url && other.is_default == one.is_default &&
                    other.min_severity == one.min_severity;
           });
         });
}

}  // namespace

RunAlerts::RunAlerts(Owner& owner, DaemonContext& context, RunLocation& base, std::string label)
    : owner_(&owner),
      context_(&context),
      base_(&base),
      label_(std::move(label)),
      streams_(
          context, base, label_,
          [this](Duration delay, const Task& task) { Scheduler()(delay, task); },
          std::bind_front(&RunAlerts::OnGone, this)),
      main_(*this, context, base, label_, nullptr),
      own_(*this, context, base, label_, &main_) {}

void RunAlerts::LoadJournal(bool again) {
  if (std::exchange(journal_loaded_, true) && !again) return;
  JournalReader reader;
  reader.ReadFolder(*context_->options.disk, base_->Get());
  for (const std::string& problem : reader.problems()) context_->board.NoteError(label_, problem);
  main_.Load(reader);
  own_.Load(reader);
}

RunAlerts::Desks RunAlerts::DesksOf(uint64_t job_id) {
  return own_.HasJob(job_id) ? Desks{&main_, &own_} : Desks{&main_};
}

void RunAlerts::ResumeDeliveries() {
  LoadJournal();
  main_.ResumeDeliveries();
  Commit().IgnoreError();
}

void RunAlerts::OnNewConfig() {
  main_.OnNewConfig();
  WatchForQuiet();
  Commit().IgnoreError();
}

void RunAlerts::Drain() {
  main_.Drain();
  own_.Drain();
  Commit().IgnoreError();
}

std::shared_ptr<Relay> RunAlerts::UseOwnConfig(uint64_t job_id, const Config& own) {
  const bool is_new = !own_.HasJob(job_id);
  if (is_new && Includes(context_->policies.Get("")->config, own)) return nullptr;
  LoadJournal();
  std::shared_ptr<Relay> relay = own_.AddJob(job_id, own);
  for (const v1::StreamHeader* running : streams_.Running()) {
    if (is_new && running->job_id() == job_id) own_.Connect(*running, TimeNow());
  }
  return relay;
}

std::string RunAlerts::Connect(const v1::StreamHeader& stream, bool ends_when_idle) {
  // The job's own helper may have sent more since this daemon read the journals.
  LoadJournal(/*again=*/stream.adopted() && !main_.HasJob(stream.job_id()));
  JobPolicy policy;
  if (context_->options.embedded())
    policy = SetJobPolicy(stream, context_->options.trust_environment, context_->policies);
  if (!policy.problem.empty()) context_->board.NoteError("", policy.problem);
  main_.AddJob(stream.job_id(), policy.key);
  streams_.Connect(stream, ends_when_idle, job_steps_[stream.job_id()]);
  const QuietIncidents::Time now = TimeNow();
  for (IncidentDesk* desk : DesksOf(stream.job_id())) desk->Connect(stream, now);
  WatchForQuiet();
  Commit().IgnoreError();
  return policy.problem;
}

void RunAlerts::Expect(const v1::OpenStream& stream) {
  LoadJournal();
  main_.AddJob(stream.header().job_id());
  streams_.Expect(stream);
}

void RunAlerts::Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step) {
  if (!streams_.Disconnect(stream, silent_at_step, job_steps_[stream.job_id()])) return;
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    desk->book().jobs().Disconnect(stream.stream_id());
    desk->NoteStreamEnd();
  }
}

bool RunAlerts::OnGone(const v1::StreamHeader& stream, int64_t step, bool ends_when_idle) {
  const double now = UnixSeconds();
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    JobIncidents& jobs = desk->book().jobs();
    if (ends_when_idle) {
      jobs.End(stream);
    } else {
      desk->Announce(jobs.Lose(stream, step, now, desk->ConfigOf(stream.job_id())->config.rules));
    }
  }
  return Commit().ok();
}

std::vector<const Incident*> RunAlerts::Judge(const v1::StreamHeader& stream,
                                              const v1::Record& record) {
  if (record.has_exit()) streams_.NoteExit(stream.stream_id());
  std::vector<const Incident*> all;
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    if (record.has_exit()) desk->NoteStreamEnd();
    if (const Incident* news = desk->Announce(
            desk->book().Apply(stream, record, desk->ConfigOf(stream.job_id())->config.rules))) {
      all.push_back(news);
    }
  }
  return all;
}

std::vector<const Incident*> RunAlerts::NoteActivity(const v1::StreamHeader& stream, int64_t step,
                                                     const QuietIncidents::Tags& tags) {
  streams_.NoteStep(stream.stream_id(), step);
  job_steps_[stream.job_id()] = step;
  const QuietIncidents::Time now = TimeNow();
  std::vector<const Incident*> all;
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    for (const Incident* resolved : desk->book().quiet().NoteActivity(
             stream, step, tags, now, desk->ConfigOf(stream.job_id())->config.rules)) {
      all.push_back(desk->Announce(resolved));
    }
  }
  return all;
}

void RunAlerts::NoteStoredExit(const v1::StreamHeader& stream) {
  streams_.NoteExit(stream.stream_id());
  Finish(stream);
  for (IncidentDesk* desk : DesksOf(stream.job_id())) desk->NoteStreamEnd();
  Commit().IgnoreError();
}

void RunAlerts::Finish(const v1::StreamHeader& stream) {
  if (!streams_.HasExited(stream.stream_id())) return;
  for (IncidentDesk* desk : DesksOf(stream.job_id())) desk->book().jobs().End(stream);
}

void RunAlerts::TellOfFinish(const v1::StreamHeader& stream, const v1::Record& exit,
                             std::span<const Incident::Tensor> last_scalars) {
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    desk->Announce(desk->book().jobs().Finish(stream, exit, last_scalars,
                                              desk->ConfigOf(stream.job_id())->config.rules));
  }
  Commit().IgnoreError();
}

void RunAlerts::Release(const v1::StreamHeader& stream) {
  main_.book().ledger().Release(stream.job_id());
  if (has_changes()) Commit().IgnoreError();
}

void RunAlerts::WatchForQuiet() {
  if (quiet_timer_set_) return;
  // A short timer, because it keeps the run in memory.
  constexpr Duration kLongestSleep = std::chrono::seconds(2);
  std::optional<Duration> sleep;
  for (const v1::StreamHeader* stream : streams_.Running()) {
    const uint64_t job_id = stream->job_id();
    for (IncidentDesk* desk : DesksOf(job_id)) {
      const QuietIncidents::Review review =
          desk->book().quiet().Check(*stream, TimeNow(), desk->ConfigOf(job_id)->config.rules);
      if (review.again_in) sleep = std::min(sleep.value_or(kLongestSleep), *review.again_in);
      for (const Incident* news : review.news) {
        // In a later task, since telling a session may remove it from streams_.
        Scheduler()({}, [this, job_id, line = AlertLine(*desk->Announce(news))] {
          Notify(job_id, line, line);
        });
      }
    }
  }
  if (!sleep) return;
  quiet_timer_set_ = true;
  owner_->Timer()(*sleep, [this] {
    quiet_timer_set_ = false;
    WatchForQuiet();
  });
}

absl::Status RunAlerts::Commit() {
  absl::Status status = main_.Commit();
  status.Update(own_.Commit());
  return status;
}

std::optional<v1::Stop> RunAlerts::StopFor(const v1::StreamHeader& stream) {
  for (IncidentDesk* desk : DesksOf(stream.job_id())) {
    const Incident* incident = desk->book().ledger().StopFor(stream);
    if (incident == nullptr) continue;
    v1::Stop stop;
    stop.set_incident(incident->id());
    stop.set_text(StopLine(*incident));
    return stop;
  }
  return std::nullopt;
}

void RunAlerts::Notify(uint64_t job_id, const std::string& key, const std::string& text) {
  v1::Notice notice;
  notice.set_key(key);
  notice.set_text(text);
  owner_->TellSessions(job_id, notice);
}

std::function<void(Duration, Task)> RunAlerts::Scheduler() {
  return [this, timer = owner_->Timer()](Duration delay, const Task& task) {
    timer(delay, [this, task] {
      task();
      Commit().IgnoreError();
      owner_->TellSessions(0, std::nullopt);
    });
  };
}

}  // namespace summaryd
