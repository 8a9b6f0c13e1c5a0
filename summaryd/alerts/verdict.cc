#include "summaryd/alerts/verdict.h"

#include <algorithm>
#include <array>
#include <utility>

#include "summaryd/config/words.h"
#include "summaryd/events/records.h"

namespace summaryd {

using v1::Incident;

const Rule* FindRule(Rules rules, Reason on, const std::string& run, const std::string& tensor,
                     unsigned kind) {
  const auto found = std::ranges::find_if(rules, [&](const Rule& rule) {
    return rule.on == on && (rule.kinds & kind) != 0 && AnyGlobMatches(rule.runs, run) &&
           AnyGlobMatches(rule.tensors, tensor);
  });
  return found == rules.end() ? nullptr : &*found;
}

Verdict VerdictOf(const Rule* rule, Severity usual) {
  Verdict verdict;
  verdict.severity = usual;
  if (rule == nullptr) return verdict;
  // A rule with no `tensors` or `kinds` does not raise the masks and skipped steps of a healthy
  // job.
  const bool aimed = !rule->tensors.empty() || rule->kinds != Rule().kinds ||
                     rule->on == Incident::REASON_PREEMPTED;
  if (usual == Incident::SEVERITY_INFO && !aimed && rule->severity > usual) return verdict;
  verdict.severity = rule->severity.value_or(usual);
  verdict.rule = rule->name;
  verdict.notify = rule->notify.value_or(std::vector<std::string>());
  verdict.routed_only = rule->notify.has_value();
  // A harmless value stops a job only if the rule also gives it a severity.
  if (rule->stop && (rule->severity || usual > Incident::SEVERITY_INFO)) {
    verdict.stop_rule = rule->name;
  }
  return verdict;
}

Verdict GradeFinding(Rules rules, const std::string& run, const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  Severity usual = Incident::SEVERITY_CRITICAL;
  if (finding.inf_from_start() || finding.harm() == v1::Finding::HARM_CONTAINED)
    usual = Incident::SEVERITY_WARNING;
  if (finding.harm() == v1::Finding::HARM_NONE) usual = Incident::SEVERITY_INFO;
  constexpr std::array kKinds = {kNan, kPosInf, kNegInf};
  std::array<const Rule*, kKinds.size()> matched{};
  std::ranges::transform(kKinds, matched.begin(), [&](unsigned kind) {
    return FindRule(rules, Incident::REASON_NONFINITE, run, record.tag(), kind);
  });
  // A rule that waits for several bad losses in a row also delays the watch's other findings of
  // those steps.
  const Rule* loss_rule = finding.watched().with_loss()
                              ? FindRule(rules, Incident::REASON_NONFINITE, run, "loss", kNan)
                              : nullptr;
  Verdict lead;
  for (size_t i = 0; i < kKinds.size(); ++i) {
    if ((FromProto(finding.counts()).kinds() & kKinds[i]) == 0) continue;
    const Rule* rule = matched[i];
    Verdict other = VerdictOf(rule, usual);
    // Use the streak that counts the kinds of value which this rule matched.
    unsigned kinds = 0;
    for (size_t j = 0; j < kKinds.size(); ++j) kinds |= matched[j] == rule ? kKinds[j] : 0;
    if (std::cmp_less_equal(kinds, finding.streaks_size()))
      other.streak = finding.streaks(static_cast<int>(kinds) - 1);
    const Rule* counting = rule != nullptr ? rule : loss_rule;
    if (counting != nullptr && std::max<uint64_t>(other.streak.length(), 1) < counting->in_a_row)
      continue;
    if (other.severity > lead.severity) std::swap(lead, other);
    if (lead.stop_rule.empty()) lead.stop_rule = other.stop_rule;
    if (other.severity < Incident::SEVERITY_WARNING) continue;
    lead.notify.insert(lead.notify.end(), other.notify.begin(), other.notify.end());
    if (other.severity == lead.severity) lead.routed_only &= other.routed_only;
  }
  return lead;
}

}  // namespace summaryd
