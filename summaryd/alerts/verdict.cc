#include "summaryd/alerts/verdict.h"

#include <algorithm>

#include "runtime/shipper/counts.h"
#include "summaryd/config/words.h"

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
  verdict.severity = rule->severity.value_or(usual);
  verdict.rule = rule->name;
  verdict.notify = rule->notify.value_or(std::vector<std::string>());
  verdict.routed_only = rule->notify.has_value();
  // What does no damage stops a job only if the rule says that it matters.
  if (rule->stop && (rule->severity || usual > Incident::SEVERITY_INFO)) {
    verdict.stop_rule = rule->name;
  }
  return verdict;
}

Verdict GradeFinding(Rules rules, const std::string& run, const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  const Severity usual =
      finding.inf_from_start() ? Incident::SEVERITY_WARNING : Incident::SEVERITY_CRITICAL;
  // The first release's writers did not count streaks.
  const uint64_t streak = finding.streak() > 0 ? finding.streak() : finding.occurrences();
  Verdict lead;
  for (const unsigned kind : {kNan, kPosInf, kNegInf}) {
    if ((FromProto(finding.counts()).kinds() & kind) == 0) continue;
    const Rule* rule = FindRule(rules, Incident::REASON_NONFINITE, run, record.tag(), kind);
    if (rule != nullptr && std::max<uint64_t>(streak, 1) < rule->in_a_row) continue;
    Verdict other = VerdictOf(rule, usual);
    if (other.severity > lead.severity) std::swap(lead, other);
    if (lead.stop_rule.empty()) lead.stop_rule = other.stop_rule;
    if (other.severity < Incident::SEVERITY_WARNING) continue;
    lead.notify.insert(lead.notify.end(), other.notify.begin(), other.notify.end());
    if (other.severity == lead.severity) lead.routed_only &= other.routed_only;
  }
  return lead;
}

}  // namespace summaryd
