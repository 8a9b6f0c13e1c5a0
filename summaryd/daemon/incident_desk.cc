#include "summaryd/daemon/incident_desk.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/silences.h"
#include "summaryd/notify/own_config.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr Duration kJournalRetry = std::chrono::seconds(1);

Outbox::ExitWait ExitWaitOf(const DaemonOptions& options, bool leaves_from_job) {
  if (leaves_from_job) return {.to_start = 2 * options.receiver_patience, .in_all = std::nullopt};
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
  return !IsStale(incident) &&
         std::ranges::any_of(incident.deliveries(), [&](const Incident::Delivery& delivery) {
           return delivery.pending() && !delivery.embedded() &&
                  served.queues.contains(delivery.receiver());
         });
}

IncidentDesk::IncidentDesk(Owner& owner, DaemonContext& context, RunLocation& base,
                           std::string label, const IncidentDesk* main)
    : owner_(&owner),
      context_(&context),
      base_(&base),
      label_(std::move(label)),
      main_(main),
      book_(/*by_own_config=*/main != nullptr),
      journal_(*context.options.disk, [&base] { return base.Get(); }),
      outbox_(*this, book_.ledger(), ExitWaitOf(context.options, leaves_from_job())) {}

void IncidentDesk::Load(const JournalReader& journals) {
  for (Incident& incident : journals.IncidentsBy(/*own_config=*/main_ != nullptr)) {
    const bool is_new = counted_.try_emplace(incident.id(), incident.severity()).second;
    if (HasJob(incident.job_id())) continue;
    Incident* known = is_new ? nullptr : WithId(incident.job_id(), incident.id());
    if (known == nullptr) {
      book_.index().Add(std::move(incident));
    } else if (incident.revision() > known->revision()) {
      book_.index().Replace(*known, std::move(incident));
    }
  }
}

void IncidentDesk::AddJob(uint64_t job_id, const std::string& policy_key) {
  jobs_[job_id].policy_key = policy_key;
}

std::shared_ptr<Relay> IncidentDesk::AddJob(uint64_t job_id, const Config& own) {
  Job& job = jobs_[job_id];
  // The run outlives each send, since a message that is queued keeps it alive.
  if (!job.relay) job.relay = std::make_shared<Relay>([this] { Scheduler()({}, [] {}); });
  if (!job.own_policy || job.own_policy->config != own) {
    job.own_policy =
        context_->policies.Relayed(job.own_policy, own, std::bind_front(&Relay::Send, job.relay));
  }
  return job.relay;
}

std::shared_ptr<const Policy> IncidentDesk::ConfigOf(uint64_t job_id) const {
  const Job& job = jobs_.at(job_id);
  return job.own_policy ? job.own_policy : context_->policies.Get(job.policy_key);
}

std::shared_ptr<const Policy> IncidentDesk::PolicyOf(uint64_t job_id) const {
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end() || (job->second.relay && !job->second.relay->HasCourier())) return nullptr;
  return ConfigOf(job_id);
}

void IncidentDesk::Connect(const v1::StreamHeader& stream, QuietIncidents::Time now) {
  jobs_.at(stream.job_id()).has_ranks |= stream.has_ranks() || stream.rank() > 0;
  book_.quiet().Connect(stream, now);
  Announce(book_.jobs().Connect(stream, now.unix_seconds));
  for (Incident* incident : book_.index().All(IncidentIndex::List::OfJob(stream.job_id()))) {
    const bool is_pending =
        std::ranges::any_of(incident->deliveries(), &Incident::Delivery::pending);
    if ((is_pending && !IsStale(*incident)) ||
        (incident->state() == Incident::STATE_FIRING && book_.ledger().IsLive(*incident))) {
      outbox_.Include(*incident);
    }
  }
}

void IncidentDesk::ResumeDeliveries() {
  const std::shared_ptr<const Policy> policy = context_->policies.Get("");
  for (Incident* incident :
       book_.index().Find([&](const Incident& one) { return IsLeftFor(*policy, one); })) {
    AddJob(incident->job_id());
    outbox_.Include(*incident);
  }
}

void IncidentDesk::OnNewConfig() {
  outbox_.IncludeActive();
  for (Incident* incident : book_.index().Find([&](const Incident& one) {
         return one.state() == Incident::STATE_FIRING && jobs_.contains(one.job_id()) &&
                (book_.ledger().IsLive(one) || one.reason() == Incident::REASON_LOST);
       })) {
    outbox_.ForgetRefusals(*incident);
    outbox_.Include(*incident);
  }
}

const Incident* IncidentDesk::TwinOf(const Incident& incident) const {
  if (main_ == nullptr) return nullptr;
  // A rule with `in_a_row` opens its incident at a later value, and so with another id.
  const auto is_twin = [&](const Incident& other) {
    const Incident::Tensor& first = incident.first();
    const Incident::Tensor& others = other.first();
    return other.id() == incident.id() ||
           (incident.reason() == Incident::REASON_NONFINITE &&
            other.reason() == incident.reason() && other.attempt() == incident.attempt() &&
            others.name() == first.name() && others.step() == first.step() &&
            others.stream_id() == first.stream_id());
  };
  return main_->book_.index().Latest(IncidentIndex::List::OfJob(incident.job_id()), is_twin);
}

Incident* IncidentDesk::WithId(uint64_t job_id, const std::string& id) const {
  return book_.index().Latest(IncidentIndex::List::OfJob(job_id),
                              [&](const Incident& other) { return other.id() == id; });
}

const Incident* IncidentDesk::Announce(const IncidentBook::News& news) {
  return news.replayed ? news.incident : Announce(news.incident);
}

const Incident* IncidentDesk::Announce(const Incident* news) {
  if (news == nullptr) return nullptr;
  outbox_.AddLinks(*news);
  // Wake the job's other streams, which must get the stop too.
  if (!news->stop_rule().empty()) Scheduler()({}, [] {});
  // The daemon's log and metrics go by its own config.
  if (main_ != nullptr) return news;
  if (std::exchange(counted_[news->id()], news->severity()) != news->severity())
    context_->board.CountIncident(*news);
  const bool resolved = news->state() == Incident::STATE_RESOLVED;
  if (news->severity() >= Incident::SEVERITY_WARNING) {
    spdlog::log(resolved ? spdlog::level::info : spdlog::level::warn, "{}{}",
                news->historic() ? "in the past: " : "", AlertLine(*news));
  }
  return news;
}

void IncidentDesk::ReviewFollowUps() {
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

absl::Status IncidentDesk::Commit() {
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

std::string IncidentDesk::WaitingMessage(uint64_t job_id) const {
  // While another stream of the job is open, that one keeps the job in its spool.
  if (!leaves_from_job() || std::ranges::count(book_.ledger().live() | std::views::values, job_id,
                                               &v1::StreamHeader::job_id) > 0) {
    return "";
  }
  return outbox_.WaitingMessage(job_id);
}

bool IncidentDesk::IsToldElsewhere(const Incident& incident, const Receiver& receiver) const {
  const Incident* twin = TwinOf(incident);
  if (twin == nullptr) return false;
  return std::ranges::any_of(main_->ConfigOf(incident.job_id())->config.receivers,
                             [&](const Receiver& served) {
                               return !DeliveryOf(*twin, served.name).receiver().empty() &&
                                      DestinationOf(served) == receiver.url;
                             });
}

bool IncidentDesk::HasRanks(uint64_t job_id) const {
  const auto job = jobs_.find(job_id);
  return job != jobs_.end() && job->second.has_ranks;
}

std::string IncidentDesk::Link(const Config& config, const std::string& id) const {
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

std::string IncidentDesk::ExplainFlags() const {
  const std::string address = context_->policies.Address();
  return RepairUtf8("--logdir " + ShellWord(base_->Get().root) +
                    (address.empty() ? "" : " --address " + ShellWord(address)));
}

std::vector<v1::Silence> IncidentDesk::Silences() const {
  return SilencesOver(base_->Get(), /*past_root=*/context_->options.embedded());
}

void IncidentDesk::Warn(uint64_t job_id, const std::string& key, const std::string& text) {
  if (main_ == nullptr) context_->board.NoteError(label_, text);
  owner_->Notify(job_id, key, "warning: " + text);
}

}  // namespace summaryd
