#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"
#include "runtime/findings/tracker.h"
#include "summaryd/config/sections.h"

namespace summaryd {
namespace {

using std::string_view_literals::operator""sv;
using v1::Incident;

constexpr unsigned Bit(Reason reason) { return 1U << static_cast<unsigned>(reason); }
constexpr unsigned kAny = ~0U;
constexpr unsigned kOfValues =
    Bit(Incident::REASON_NONFINITE) | Bit(Incident::REASON_BOUND) | Bit(Incident::REASON_SPIKE);

// Each key, with the conditions that it suits.
constexpr std::array<std::pair<std::string_view, unsigned>, 15> kKeys = {{
    {"name", kAny},
    {"on", kAny},
    {"runs", kAny},
    {"severity", kAny},
    {"notify", kAny},
    {"stop", ~Bit(Incident::REASON_FINISHED)},
    {"tensors", kOfValues | Bit(Incident::REASON_QUIET)},
    {"in_a_row", kOfValues},
    {"kinds", Bit(Incident::REASON_NONFINITE)},
    {"min", Bit(Incident::REASON_BOUND)},
    {"max", Bit(Incident::REASON_BOUND)},
    {"factor", Bit(Incident::REASON_SPIKE)},
    {"window", Bit(Incident::REASON_SPIKE)},
    {"direction", Bit(Incident::REASON_SPIKE)},
    {"after", Bit(Incident::REASON_QUIET)},
}};

void CheckKeys(const Table& table, const std::vector<int>& conditions) {
  std::vector<std::string_view> names;
  for (const auto& [key, suited] : kKeys) {
    names.push_back(key);
    if (!table.Has(key) || conditions.empty()) continue;
    // A filter must suit every condition of the rule, or the rule would match more than it seems
    // to. A setting need only suit one.
    const auto suits = [bits = suited](int on) {
      return (bits & Bit(static_cast<Reason>(on))) != 0;
    };
    if (key == "tensors" ? std::ranges::all_of(conditions, suits)
                         : std::ranges::any_of(conditions, suits)) {
      continue;
    }
    std::string fitting;
    for (int on = 0; on < Incident::Reason_ARRAYSIZE; ++on) {
      if (suits(on))
        absl::StrAppend(&fitting, fitting.empty() ? "" : " or ", Quoted(ReasonWords()[on]));
    }
    table.Complain(key, absl::StrFormat("%s needs on = %s", key, fitting));
  }
  table.AllowOnly(names, "in a rule");
}

std::vector<std::string> ReadFilter(const Table& table, std::string_view key) {
  const std::optional<std::vector<std::string>> words = table.Strings(key);
  if (words && words->empty()) {
    table.Complain(key, absl::StrFormat("%s is empty, so the rule would match nothing", key));
  }
  return words.value_or(std::vector<std::string>());
}

void ReadActions(const Table& table, const Config& config, Rule& rule) {
  if (const auto severity = table.Keyword("severity", SeverityWords(), "severity")) {
    rule.severity = static_cast<Severity>(*severity);
  }
  rule.stop = table.Bool("stop").value_or(false);
  if (rule.stop && rule.severity == Incident::SEVERITY_UNSPECIFIED) {
    table.Complain("stop", R"(a rule with severity = "ignore" opens no incident to stop the job)");
  }
  rule.notify = table.Strings("notify");
  if (!rule.notify) return;
  std::vector<std::string_view> names;
  names.reserve(config.receivers.size());
  for (const Receiver& receiver : config.receivers) names.emplace_back(receiver.name);
  for (const std::string& name : *rule.notify) {
    if (std::ranges::find(names, name) != names.end() || name == kDefaultWebhook) continue;
    table.Complain("notify", absl::StrFormat("no receiver is named %s; %s", Quoted(name),
                                             Suggest(name, names)));
  }
}

void ReadThresholds(const Table& table, Rule& rule) {
  rule.in_a_row = table.Integer("in_a_row", 1, kMaxStreak).value_or(1);
  rule.min = table.Number("min");
  rule.max = table.Number("max");
  if (rule.min && rule.max && *rule.min > *rule.max) table.Complain("min", "min is above max");
  rule.factor = table.Number("factor").value_or(rule.factor);
  if (rule.factor <= 0 || std::isinf(rule.factor)) {
    table.Complain("factor", "factor must be finite and above 0");
  }
  rule.window = table.Integer("window", 5, 1000).value_or(rule.window);
  rule.direction = static_cast<Rule::Direction>(
      table.Keyword("direction", std::array{"up"sv, "down"sv, "both"sv}, "direction").value_or(0));
  rule.after = table.Time("after").value_or(rule.after);
  if (rule.after < std::chrono::milliseconds(100)) {
    table.Complain("after", R"(after must be at least "100ms")");
  }
}

}  // namespace

std::vector<Rule> ReadRules(const Table& table, size_t number, const Config& config) {
  std::vector<int> conditions = {Incident::REASON_NONFINITE};
  if (table.Has("on")) {
    ReadFilter(table, "on");
    conditions = table.KeywordList("on", ReasonWords(), "condition");
  }
  CheckKeys(table, conditions);

  Rule rule;
  rule.name = table.String("name").value_or(absl::StrCat("rule-", number));
  rule.runs = ReadFilter(table, "runs");
  rule.tensors = ReadFilter(table, "tensors");
  if (!ReadFilter(table, "kinds").empty()) {
    static_assert(kNan == 1 && kPosInf == 2 && kNegInf == 4);
    rule.kinds = 0;
    for (const int kind :
         table.KeywordList("kinds", std::array{"nan"sv, "+inf"sv, "-inf"sv}, "kind")) {
      rule.kinds |= 1U << static_cast<unsigned>(kind);
    }
  }
  ReadActions(table, config, rule);
  ReadThresholds(table, rule);

  std::vector<Rule> rules;
  for (const int on : conditions) {
    rule.on = static_cast<Reason>(on);
    if (on == Incident::REASON_BOUND && !table.Has("min") && !table.Has("max") &&
        rule.severity != Incident::SEVERITY_UNSPECIFIED) {
      table.Complain("on", "a bound needs min, max or both");
    }
    rules.push_back(rule);
  }
  return rules;
}

}  // namespace summaryd
