#include "summaryd/daemon/stream_rules.h"

#include "runtime/base/checksum.h"
#include "summaryd/config/words.h"

namespace summaryd {

void StreamRules::Refresh() {
  bool has_changed = false;
  const RunAlerts::Desks desks = alerts_->DesksOf(stream_->job_id());
  judges_.resize(desks.size());
  for (size_t i = 0; i < desks.size(); ++i) {
    const std::shared_ptr<const Policy> policy = desks[i]->ConfigOf(stream_->job_id());
    if (policy == judges_[i].policy) continue;
    has_changed = true;
    judges_[i] = {
        .desk = desks[i], .policy = policy, .monitor = MonitorFor(*desks[i], policy->config.rules)};
  }
  if (!has_changed) return;
  v1::RuleHints& hints = hints_.emplace();
  needs_tags_ = is_needed_ = false;
  for (const Judge& judge : judges_) {
    needs_tags_ |= QuietIncidents::NeedsTags(judge.policy->config.rules, stream_->run());
    is_needed_ |= needs_tags_ || judge.monitor;
    for (const Rule& rule : judge.policy->config.rules) {
      if (!AnyGlobMatches(rule.runs, stream_->run())) continue;
      if (rule.on == v1::Incident::REASON_FINISHED) hints.set_wants_status(true);
      if (rule.on == v1::Incident::REASON_NONFINITE && rule.in_a_row > 1)
        hints.add_streaks(rule.in_a_row);
    }
  }
  if (hints.wants_status() && !last_scalars_) last_scalars_.emplace();
}

std::unique_ptr<ValueMonitor> StreamRules::MonitorFor(IncidentDesk& desk, Rules rules) const {
  const TensorIncidents& tensors = desk.book().tensors();
  if (!ValueMonitor::IsNeeded(rules, stream_->run()) && !tensors.HoldsBreachOf(*stream_))
    return nullptr;
  return std::make_unique<ValueMonitor>(
      rules, stream_->run(), [&tensors, stream = stream_](Reason reason, const std::string& tag) {
        return tensors.HolderOf(*stream, reason, StableHash(tag)) != nullptr;
      });
}

void StreamRules::Observe(const v1::Record& record, OnNews on_news) {
  if (needs_tags_ && !record.tag().empty()) tags_.insert(record.tag());
  for (const Judge& judge : judges_) {
    if (!judge.monitor) continue;
    judge.monitor->Observe(record, [&](const Breach& breach) {
      if (const v1::Incident* news = judge.desk->Announce(judge.desk->book().Apply(
              *stream_, breach, record.sequence(), record.wall_time_unix_seconds()))) {
        on_news(*news);
      }
    });
  }
}

bool StreamRules::TryObserve(const PlainScalar& scalar, absl::FunctionRef<bool()> store) {
  if (needs_tags_ && !tags_.contains(absl::string_view(scalar.tag.data(), scalar.tag.size())))
    return false;
  return TryObserve(judges_, scalar, store);
}

// NOLINTNEXTLINE(misc-no-recursion): there are two judges at most
bool StreamRules::TryObserve(std::span<Judge> judges, const PlainScalar& scalar,
                             absl::FunctionRef<bool()> store) {
  if (judges.empty()) return store();
  if (!judges.front().monitor) return TryObserve(judges.subspan(1), scalar, store);
  return judges.front().monitor->TryObserve(
      scalar, [&] { return TryObserve(judges.subspan(1), scalar, store); });
}

void StreamRules::Settle(OnNews on_news) {
  for (const Judge& judge : judges_) {
    if (!judge.monitor) continue;
    judge.monitor->Settle([&](const Breach& breach) {
      if (const v1::Incident* news = judge.desk->Announce(
              judge.desk->book().Apply(*stream_, breach, /*sequence=*/0, UnixSeconds()))) {
        on_news(*news);
      }
    });
  }
}

}  // namespace summaryd
