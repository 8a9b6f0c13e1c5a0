#include "summaryd/alerts/value_monitor.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "runtime/base/limits.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using v1::Incident;

SpikeDetector DetectorFor(const Rule& rule) {
  return SpikeDetector({.factor = rule.factor,
                        .window = rule.window,
                        .warm_up = std::min<size_t>(20, rule.window),
                        .least_spread = 0.05,
                        .finds_rises = rule.direction != Rule::Direction::kDown,
                        .finds_falls = rule.direction != Rule::Direction::kUp});
}

struct Complaint {
  double value;
  std::string text;
};

std::optional<Complaint> CheckBound(const Rule& rule, double low, double high) {
  if (rule.max && high > *rule.max) {
    return Complaint{.value = high, .text = absl::StrFormat("above the maximum of %g", *rule.max)};
  }
  if (rule.min && low < *rule.min) {
    return Complaint{.value = low, .text = absl::StrFormat("below the minimum of %g", *rule.min)};
  }
  return std::nullopt;
}

// A rule that was written for the script's scalars must not meet a watch's memory or step time.
bool IsMeantFor(const Rule& rule, const std::string& tag) {
  const bool is_basic_curve =
      tag.starts_with("watch/") && !tag.ends_with("_norm") && tag != "watch/skipped";
  return !is_basic_curve || std::ranges::any_of(rule.tensors, [](const std::string& glob) {
    return glob.starts_with("watch/");
  });
}

Breach Recovery(Reason reason, const std::string& tag) {
  Breach breach = {.reason = reason, .recovered = true, .verdict = {}, .tensor = {}};
  breach.tensor.set_name(tag);
  return breach;
}

}  // namespace

// A spike joins the window, so that a new level stops being news. But spikes in a row must not
// shift the median before the rule has counted the streak.
void ValueMonitor::Check::Remember(double value, bool is_spike) {
  spikes_in_a_row = is_spike ? spikes_in_a_row + 1 : 0;
  if (spikes && (!is_spike || spikes_in_a_row >= rule->in_a_row)) spikes->Add(value);
}

bool ValueMonitor::IsNeeded(Rules rules, const std::string& run) {
  return std::ranges::any_of(rules, [&](const Rule& rule) {
    return std::ranges::count(kReasons, rule.on) > 0 && AnyGlobMatches(rule.runs, run);
  });
}

ValueMonitor::Checks& ValueMonitor::ChecksOf(const std::string& tag) {
  const auto [place, is_new] = tags_.try_emplace(tag);
  if (!is_new) return place->second;
  for (const Reason reason : kReasons) {
    Check check;
    const auto rule = std::ranges::find_if(rules_, [&](const Rule& one) {
      return IsMeantFor(one, tag) && FindRule({&one, 1}, reason, run_, tag) != nullptr;
    });
    check.rule = rule == rules_.end() ? nullptr : &*rule;
    if (check.rule != nullptr && check.rule->severity == Incident::SEVERITY_UNSPECIFIED) {
      check.rule = nullptr;
    }
    if (check.rule != nullptr && reason == Incident::REASON_SPIKE)
      check.spikes = DetectorFor(*check.rule);
    check.health.occurrences = is_held_(reason, tag) ? 1 : 0;
    if (check.rule != nullptr || check.health.occurrences > 0) {
      place->second.emplace_back(reason, std::move(check));
    }
  }
  return place->second;
}

void ValueMonitor::Observe(const v1::Record& record, OnBreach on_breach) {
  const bool scalar = record.has_scalar();
  if (!scalar && record.histogram().num() == 0) return;
  if (tags_.size() >= kMaxTagsPerRun && !tags_.contains(record.tag())) return;
  const double low = scalar ? record.scalar() : record.histogram().min();
  const double high = scalar ? record.scalar() : record.histogram().max();
  const double value = scalar ? high : std::max(-low, high);
  if (!std::isfinite(low) || !std::isfinite(high)) return;  // That is for the `nonfinite` rules.

  for (auto& [reason, check] : ChecksOf(record.tag())) {
    std::optional<Complaint> complaint;
    if (check.spikes) {
      const std::optional<Spike> spike = check.spikes->Test(value);
      check.Remember(value, spike.has_value());
      if (spike)
        complaint = {.value = value,
                     .text = absl::StrFormat("a jump from about %.4g", spike->usual)};
    } else if (check.rule != nullptr) {
      complaint = CheckBound(*check.rule, low, high);
    }
    // Track a breach as if it were a NaN, so that streaks and recovery work the same way.
    const std::optional<Finding> finding = Track(check.health, Reading::Of(complaint ? NAN : value),
                                                 record.step(), record.wall_time_unix_seconds());
    if (finding && finding->recovered) on_breach(Recovery(reason, record.tag()));
    check.restarted |= finding && finding->restarted;
    if (!finding || !complaint || finding->streaks.back().length < check.rule->in_a_row) continue;

    Breach breach = {.reason = reason,
                     .recovered = false,
                     .verdict = VerdictOf(check.rule, Incident::SEVERITY_WARNING),
                     .tensor = {},
                     .episode = {.restarted = std::exchange(check.restarted, false),
                                 .occurrences = finding->occurrences,
                                 .streak = finding->streaks.back().length,
                                 .streak_order = finding->streaks.back().start_order}};
    breach.tensor.set_name(record.tag());
    breach.tensor.set_step(record.step());
    breach.tensor.mutable_counts()->set_size(
        scalar ? 1 : static_cast<uint64_t>(std::clamp(record.histogram().num(), 0.0, 1e18)));
    breach.tensor.set_value(complaint->value);
    breach.tensor.set_complaint(complaint->text);
    v1::Timing& timing = *breach.tensor.mutable_timing();
    timing.set_order(finding->timing.order);
    timing.set_finite_after_order(finding->timing.finite_after_order);
    timing.set_finite_after_unix_seconds(finding->timing.finite_after_unix_seconds);
    for (const Sample& sample : finding->recent) {
      v1::Sample& recent = *breach.tensor.add_recent();
      recent.set_step(sample.step);
      recent.set_value(sample.value);
    }
    on_breach(breach);
  }
}

bool ValueMonitor::TryObserve(const PlainScalar& scalar, absl::FunctionRef<bool()> store) {
  const auto checks = tags_.find(absl::string_view(scalar.tag.data(), scalar.tag.size()));
  if (checks == tags_.end() || !std::isfinite(scalar.value)) return false;
  for (const auto& [reason, check] : checks->second) {
    if (check.health.occurrences > 0) return false;
    if (check.rule == nullptr) continue;
    if (check.spikes ? check.spikes->Test(scalar.value).has_value()
                     : CheckBound(*check.rule, scalar.value, scalar.value).has_value())
      return false;
  }
  if (!store()) return false;
  for (auto& [reason, check] : checks->second) {
    check.Remember(scalar.value, /*is_spike=*/false);
    TrackFinite(check.health, scalar.step, scalar.value, scalar.wall_time_unix_seconds);
  }
  return true;
}

void ValueMonitor::Settle(OnBreach on_breach) {
  for (auto& [tag, checks] : tags_) {
    for (auto& [reason, check] : checks) {
      if (RecoverIfFinite(check.health)) on_breach(Recovery(reason, tag));
    }
  }
}

}  // namespace summaryd
