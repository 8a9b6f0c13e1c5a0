#include "summaryd/daemon/run_alerts.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/silences.h"
#include "summaryd/daemon/job_config.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr Duration kJournalRetry = std::chrono::seconds(1);
constexpr int kMaxQuietDoublings = 4;

Outbox::ExitWait ExitWaitOf(const DaemonOptions& options) {
  if (options.embedded())
    return {.to_start = 2 * options.receiver_patience, .in_all = std::nullopt};
  return {.to_start = options.receiver_patience, .in_all = options.receiver_patience};
}

std::string RegexFor(std::string_view text) {
  std::string regex;
  for (const char c : text) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(c) != std::string_view::npos) regex += '\\';
    regex += c;
  }
  return regex;
}

}  // namespace

bool IsLeftFor(const Policy& served, const Incident& incident) {
  constexpr double kStaleSeconds = 7 * 24 * 3600;
  return UnixSeconds() <
             std::max(incident.updated_unix_seconds(), incident.resolved_unix_seconds()) +
                 kStaleSeconds &&
         std::ranges::any_of(
             incident.deliveries(),
             [&](const Incident::Delivery& delivery) {
               return delivery.pending() && !delivery.embedded() &&
                      served.queues.contains(delivery.receiver());
             });
}

RunAlerts::RunAlerts(Owner& owner, DaemonContext& context, RunLocation& base, std::string label)
    : owner_(&owner),
      context_(&context),
      base_(&base),
      label_(std::move(label)),
      streams_(
          context, base, label_,
          [this](Duration delay, const Task& task) { Scheduler()(delay, task); },
          std::bind_front(&RunAlerts::OnGone, this)),
      journal_(*context.options.disk, [&base] { return base.Get(); }),
      outbox_(*this, book_.ledger(), ExitWaitOf(context.options)) {}

void RunAlerts::LoadJournal() {
  if (std::exchange(journal_loaded_, true)) return;
  JournalReader reader;
  reader.ReadFolder(*context_->options.disk, base_->Get());
  for (const std::string& problem : reader.problems()) context_->board.NoteError(label_, problem);
  for (Incident& incident : reader.Incidents()) {
    counted_[incident.id()] = incident.severity();
    book_.index().Add(std::move(incident));
  }
}

void RunAlerts::ResumeDeliveries() {
  LoadJournal();
  const std::shared_ptr<const Policy> policy = context_->policies.Get("");
  for (Incident* incident :
       book_.index().Find([&](const Incident& one) { return IsLeftFor(*policy, one); })) {
    jobs_.try_emplace(incident->job_id());
    outbox_.Include(*incident);
  }
  Commit().IgnoreError();
}

void RunAlerts::OnNewConfig() {
  outbox_.IncludeActive();
  for (Incident* incident : book_.index().Find([&](const Incident& one) {
         return one.state() == Incident::STATE_FIRING && jobs_.contains(one.job_id()) &&
                (book_.ledger().IsLive(one) || one.reason() == Incident::REASON_LOST);
       })) {
    outbox_.ForgetRefusals(*incident);
    outbox_.Include(*incident);
  }
  WatchForQuiet();
  Commit().IgnoreError();
}

void RunAlerts::Drain() {
  outbox_.IncludeActive();
  Commit().IgnoreError();
}

std::string RunAlerts::Connect(const v1::StreamHeader& stream, bool ends_when_idle) {
  LoadJournal();
  Job& job = jobs_[stream.job_id()];
  job.heard = Now();
  job.has_ranks |= stream.has_ranks() || stream.rank() > 0;
  std::string problem;
  if (context_->options.embedded()) {
    JobPolicy policy =
        SetJobPolicy(stream, context_->options.trust_environment, context_->policies);
    job.policy_key = std::move(policy.key);
    problem = std::move(policy.problem);
  }
  if (!problem.empty()) context_->board.NoteError("", problem);
  streams_.Connect(stream, ends_when_idle, job.step);
  Announce(book_.jobs().Connect(stream, UnixSeconds()));
  for (Incident* incident : book_.index().All(IncidentIndex::List::OfJob(stream.job_id()))) {
    if (std::ranges::any_of(incident->deliveries(), &Incident::Delivery::pending) ||
        (incident->state() == Incident::STATE_FIRING && book_.ledger().IsLive(*incident))) {
      outbox_.Include(*incident);
    }
  }
  WatchForQuiet();
  Commit().IgnoreError();
  return problem;
}

void RunAlerts::Expect(const v1::OpenStream& stream) {
  LoadJournal();
  jobs_.try_emplace(stream.header().job_id());
  streams_.Expect(stream);
}

void RunAlerts::Disconnect(const v1::StreamHeader& stream, std::optional<int64_t> silent_at_step) {
  if (!streams_.Disconnect(stream, silent_at_step, jobs_[stream.job_id()].step)) return;
  book_.jobs().Disconnect(stream.stream_id());
  a_stream_has_ended_ = true;
}

bool RunAlerts::OnGone(const v1::StreamHeader& stream, int64_t step, bool ends_when_idle) {
  if (ends_when_idle) {
    book_.jobs().End(stream);
  } else {
    Announce(
        book_.jobs().Lose(stream, step, UnixSeconds(), PolicyOf(stream.job_id())->config.rules));
  }
  return Commit().ok();
}

const Incident* RunAlerts::Announce(const Incident* news) {
  if (news == nullptr) return nullptr;
  if (std::exchange(counted_[news->id()], news->severity()) != news->severity())
    context_->board.CountIncident(*news);
  const bool resolved = news->state() == Incident::STATE_RESOLVED;
  if (news->severity() >= Incident::SEVERITY_WARNING) {
    spdlog::log(resolved ? spdlog::level::info : spdlog::level::warn, "{}{}",
                news->historic() ? "in the past: " : "", AlertLine(*news));
  }
  // Wake the job's other streams, which must get the stop too.
  if (!news->stop_rule().empty()) Scheduler()({}, [] {});
  return news;
}

const Incident* RunAlerts::Judge(const v1::StreamHeader& stream, const v1::Record& record) {
  if (record.has_exit()) {
    streams_.NoteExit(stream.stream_id());
    a_stream_has_ended_ = true;
  }
  const IncidentBook::News news =
      book_.Apply(stream, record, PolicyOf(stream.job_id())->config.rules);
  return news.replayed ? news.incident : Announce(news.incident);
}

const Incident* RunAlerts::Judge(const v1::StreamHeader& stream, const Breach& breach,
                                 uint64_t sequence, double unix_seconds) {
  const IncidentBook::News news = book_.Apply(stream, breach, sequence, unix_seconds);
  return news.replayed ? news.incident : Announce(news.incident);
}

const Incident* RunAlerts::NoteActivity(const v1::StreamHeader& stream, int64_t step) {
  streams_.NoteStep(stream.stream_id(), step);
  Job& job = jobs_[stream.job_id()];
  job.heard = Now();
  job.step = step;
  const Incident* resolved = book_.quiet().NoteActivity(stream, UnixSeconds());
  if (resolved != nullptr) ++job.quiet_spells;
  return Announce(resolved);
}

void RunAlerts::Finish(const v1::StreamHeader& stream) {
  if (streams_.HasExited(stream.stream_id())) book_.jobs().End(stream);
}

void RunAlerts::TellOfFinish(const v1::StreamHeader& stream, const v1::Record& exit,
                             std::span<const Incident::Tensor> last_scalars) {
  Announce(
      book_.jobs().Finish(stream, exit, last_scalars, PolicyOf(stream.job_id())->config.rules));
  Commit().IgnoreError();
}

void RunAlerts::Release(const v1::StreamHeader& stream) {
  book_.ledger().Release(stream.job_id());
  if (has_changes()) Commit().IgnoreError();
}

void RunAlerts::WatchForQuiet() {
  if (quiet_timer_set_) return;
  std::optional<Duration> sleep;
  for (const v1::StreamHeader* running : streams_.Running()) {
    const v1::StreamHeader& stream = *running;
    const std::shared_ptr<const Policy> policy = PolicyOf(stream.job_id());
    const Rule* rule = FindRule(policy->config.rules, Incident::REASON_QUIET, stream.run());
    const Verdict verdict = VerdictOf(rule, Incident::SEVERITY_WARNING);
    if (rule == nullptr || verdict.ignored()) continue;
    // A job whose rhythm is just slower than the rule's would otherwise never stop notifying.
    const Job& job = jobs_[stream.job_id()];
    const Duration after = rule->after * (1 << std::min(job.quiet_spells, kMaxQuietDoublings));
    sleep = std::min(
        {sleep.value_or(Duration::max()), rule->after / 4, Duration(std::chrono::seconds(2))});
    if (Now() < job.heard + after) continue;
    const double seconds = std::chrono::duration<double>(after).count();
    if (const Incident* news =
            Announce(book_.quiet().MarkQuiet(stream, job.step, UnixSeconds(), seconds, verdict))) {
      v1::Notice notice;
      notice.set_key(AlertLine(*news));
      notice.set_text(notice.key());
      Commit().IgnoreError();
      // Do it in a later task, since telling a session may remove it from streams_.
      owner_->Timer()(
          {}, [this, job_id = stream.job_id(), notice] { owner_->TellSessions(job_id, notice); });
    }
  }
  if (!sleep) return;
  quiet_timer_set_ = true;
  owner_->Timer()(*sleep, [this] {
    quiet_timer_set_ = false;
    WatchForQuiet();
  });
}

void RunAlerts::ReviewFollowUps() {
  const double now = UnixSeconds();
  follow_ups_.Review(book_.ledger(), now, a_stream_has_ended_);
  if (!follow_ups_.next_due()) return;
  // A short timer, because it keeps the run in memory.
  const double wake = std::min(*follow_ups_.next_due(), now + 2);
  if (follow_up_timer_ && *follow_up_timer_ <= wake) return;
  follow_up_timer_ = wake;
  Scheduler()(std::chrono::ceil<Duration>(std::chrono::duration<double>(wake - now)), [this, wake] {
    if (follow_up_timer_ == wake) follow_up_timer_.reset();
  });
}

absl::Status RunAlerts::Commit() {
  ReviewFollowUps();
  if (std::exchange(a_stream_has_ended_, false)) outbox_.IncludeActive();
  outbox_.Review();
  absl::Status status = journal_.AppendChanges(book_.index());
  if (status.ok()) return status;
  context_->board.NoteDiskError(label_, "the incident journal: " + MessageOf(status));
  if (!std::exchange(journal_retry_scheduled_, true)) {
    Scheduler()(kJournalRetry, [this] { journal_retry_scheduled_ = false; });
  }
  return status;
}

bool RunAlerts::Settled(uint64_t job_id) const {
  return !has_changes() && outbox_.AllTried(job_id) && WhyBlocked(job_id).empty();
}

bool RunAlerts::HasRanks(uint64_t job_id) const {
  const auto job = jobs_.find(job_id);
  return job != jobs_.end() && job->second.has_ranks;
}

std::optional<v1::Stop> RunAlerts::StopFor(const v1::StreamHeader& stream) {
  const Incident* incident = book_.ledger().StopFor(stream);
  if (incident == nullptr) return std::nullopt;
  v1::Stop stop;
  stop.set_incident(incident->id());
  stop.set_text(StopLine(*incident));
  return stop;
}

std::shared_ptr<const Policy> RunAlerts::PolicyOf(uint64_t job_id) const {
  const auto job = jobs_.find(job_id);
  return job == jobs_.end() ? nullptr : context_->policies.Get(job->second.policy_key);
}

std::unique_ptr<ValueMonitor> RunAlerts::MonitorFor(const v1::StreamHeader& stream,
                                                    const Policy& policy) {
  if (!ValueMonitor::IsNeeded(policy.config.rules, stream.run()) &&
      !book_.tensors().HoldsBreachOf(stream)) {
    return nullptr;
  }
  return std::make_unique<ValueMonitor>(
      policy.config.rules, stream.run(), [this, stream](Reason reason, const std::string& tag) {
        return book_.tensors().HolderOf(stream, reason, StableHash(tag)) != nullptr;
      });
}

std::string RunAlerts::Link(const Config& config, const std::string& id) const {
  std::string url = context_->policies.TensorBoardUrl(config);
  url = url.substr(0, url.find_first_of("?#"));
  if (url.empty()) return "";
  // The embedded daemon does not know TensorBoard's logdir, so the link uses only the folder's
  // name.
  const Location base = base_->Get();
  const std::string run = context_->options.embedded()
                              ? std::filesystem::path(base.root).filename().string()
                              : base.relative;
  return absl::StrCat(url, url.ends_with('/') ? "" : "/",
                      "?runFilter=", PercentEncode(RegexFor(RepairUtf8(run, 200)), "-/"),
                      "#numerics&incident=", id);
}

std::string RunAlerts::ExplainFlags() const {
  const std::string address = context_->policies.Address();
  return RepairUtf8("--logdir " + ShellWord(base_->Get().root) +
                    (address.empty() ? "" : " --address " + ShellWord(address)));
}

std::vector<v1::Silence> RunAlerts::Silences() const {
  return SilencesOver(base_->Get(), /*past_root=*/context_->options.embedded());
}

void RunAlerts::Warn(uint64_t job_id, const std::string& key, const std::string& text) {
  context_->board.NoteError(label_, text);
  v1::Notice notice;
  notice.set_key(key);
  notice.set_text("warning: " + text);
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
