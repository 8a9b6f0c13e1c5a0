// Applies the rules to one finding or other condition.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "summaryd/config/config.h"

namespace summaryd {

using Rules = std::span<const Rule>;

struct Verdict {
  bool ignored() const { return severity == v1::Incident::SEVERITY_UNSPECIFIED; }

  Severity severity = v1::Incident::SEVERITY_UNSPECIFIED;
  std::string rule;  // Empty: the default grading.
  std::vector<std::string> notify;
  bool routed_only = false;  // It is not for the default receivers.
  std::string stop_rule;
  // For a finding: the bad values in a row that the rule counted. Unset if that is not known.
  v1::Streak streak;
};

// The first rule for a condition that matches, if any.
const Rule* FindRule(Rules rules, Reason on, const std::string& run, const std::string& tensor = "",
                     unsigned kind = ~0U);

// `usual` holds where there is no rule, or it sets no severity.
Verdict VerdictOf(const Rule* rule, Severity usual);

// Matches each kind of value in the finding to its own rule, and returns the most severe verdict.
Verdict GradeFinding(Rules rules, const std::string& run, const v1::Record& record);

}  // namespace summaryd
