#include "summaryd/alerts/quiet_incidents.h"

#include <algorithm>

#include "runtime/base/checksum.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kMaxQuietDoublings = 4;

bool Ignores(const Rule& rule) { return rule.severity == Incident::SEVERITY_UNSPECIFIED; }

// Each rule with `tensors` applies, up to the first one without.
std::vector<const Rule*> QuietRulesFor(Rules rules, const std::string& run) {
  std::vector<const Rule*> applying;
  for (const Rule& rule : rules) {
    if (rule.on != Incident::REASON_QUIET || !AnyGlobMatches(rule.runs, run)) continue;
    applying.push_back(&rule);
    if (rule.tensors.empty()) break;
  }
  return applying;
}

bool CountsEveryTag(const Rule& rule, const std::vector<const Rule*>& applying) {
  return rule.tensors.empty() &&
         std::ranges::none_of(applying, [](const Rule* other) { return Ignores(*other); });
}

// A tag counts for each rule that matches it, unless an earlier rule ignores it.
bool CountsFor(const Rule& rule, const std::string& tag, const std::vector<const Rule*>& applying) {
  for (const Rule* other : applying) {
    if (!AnyGlobMatches(other->tensors, tag)) continue;
    if (other == &rule || Ignores(*other)) return other == &rule;
  }
  return false;
}

}  // namespace

bool QuietIncidents::NeedsTags(Rules rules, const std::string& run) {
  const std::vector<const Rule*> applying = QuietRulesFor(rules, run);
  return !applying.empty() && !applying.front()->tensors.empty();
}

QuietIncidents::Clock& QuietIncidents::ClockOf(Job& job, const Rule& rule,
                                               const std::vector<const Rule*>& applying) {
  // A rule from a new config starts at the job's latest activity.
  return CountsEveryTag(rule, applying)
             ? job.any_tag
             : job.by_rule.try_emplace(rule.name, job.any_tag).first->second;
}

void QuietIncidents::Connect(const v1::StreamHeader& stream, Time now) {
  Job& job = jobs_[stream.job_id()];
  job.has_ranks |= stream.has_ranks() || stream.rank() > 0;
  job.any_tag.heard = now;
  for (auto& [rule, clock] : job.by_rule) clock.heard = now;
}

std::vector<const Incident*> QuietIncidents::NoteActivity(const v1::StreamHeader& stream,
                                                          int64_t step, const Tags& tags, Time now,
                                                          Rules rules) {
  Job& job = jobs_[stream.job_id()];
  const std::vector<const Rule*> applying = QuietRulesFor(rules, stream.run());
  std::set<std::string> unheard;
  for (const Rule* rule : applying) {
    const auto counts = [&](const std::string& tag) { return CountsFor(*rule, tag, applying); };
    Clock& clock = ClockOf(job, *rule, applying);
    if (CountsEveryTag(*rule, applying) || std::ranges::any_of(tags, counts)) {
      clock = {.heard = now, .step = step, .spells = clock.spells};
    } else {
      unheard.insert(rule->name);
    }
  }
  job.any_tag = {.heard = now, .step = step, .spells = job.any_tag.spells};
  std::vector<const Incident*> resolved;
  while (
      Incident* quiet = ledger_->LatestOpen(
          List::WithReason(stream.job_id(), Incident::REASON_QUIET), stream,
          [&](const Incident& one) { return !one.has_exit() && !unheard.contains(one.rule()); })) {
    MarkResolved(index_->Edit(*quiet), now.unix_seconds);
    resolved.push_back(quiet);
    for (const Rule* rule : applying) {
      if (rule->name == quiet->rule()) ++ClockOf(job, *rule, applying).spells;
    }
  }
  return resolved;
}

QuietIncidents::Review QuietIncidents::Check(const v1::StreamHeader& stream, Time now,
                                             Rules rules) {
  Review review;
  const std::vector<const Rule*> applying = QuietRulesFor(rules, stream.run());
  for (const Rule* rule : applying) {
    if (Ignores(*rule)) continue;
    review.again_in = std::min(review.again_in.value_or(Duration::max()), rule->after / 4);
    // A job whose rhythm is just slower than the rule's would otherwise never stop notifying.
    const Clock& clock = ClockOf(jobs_[stream.job_id()], *rule, applying);
    const Duration after = rule->after * (1 << std::min(clock.spells, kMaxQuietDoublings));
    if (now.steady < clock.heard.steady + after) continue;
    if (const Incident* news = MarkQuiet(stream, *rule, clock, after, now))
      review.news.push_back(news);
  }
  return review;
}

const Incident* QuietIncidents::MarkQuiet(const v1::StreamHeader& stream, const Rule& rule,
                                          const Clock& clock, Duration after, Time now) {
  const double quiet_seconds = std::chrono::duration<double>(after).count();
  Incident* incident = index_->Latest(
      List::WithReason(stream.job_id(), Incident::REASON_QUIET), [&](const Incident& other) {
        return other.rule() == rule.name && ledger_->Concerns(other, stream) &&
               (other.state() == Incident::STATE_FIRING ||
                CanRelapse(other, now.unix_seconds - quiet_seconds));
      });
  if (incident != nullptr && incident->state() == Incident::STATE_FIRING) return nullptr;
  if (incident == nullptr) {
    incident = &ledger_->Open(stream, Incident::REASON_QUIET,
                              SequenceAt(clock.heard.unix_seconds) ^ StableHash(rule.name),
                              clock.step, now.unix_seconds);
    incident->mutable_quiet_tags()->Add(rule.tensors.begin(), rule.tensors.end());
    // Ranks may log at different paces, so their steps do not show which one holds up the rest.
    incident->set_names_no_rank(jobs_[stream.job_id()].has_ranks);
    if (incident->names_no_rank()) {
      incident->clear_rank();
      incident->clear_host();
    }
  }
  incident->set_step(clock.step);
  incident->set_quiet_seconds(quiet_seconds);
  index_->EditMember(*incident, stream.stream_id());
  MarkActive(*incident, clock.step, now.unix_seconds);
  ledger_->ApplyVerdict(*incident, VerdictOf(&rule, Incident::SEVERITY_WARNING));
  return incident;
}

}  // namespace summaryd
