#include "summaryd/alerts/value_monitor.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "runtime/base/limits.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr size_t kWarmUp = 20;
// Medians cost more than all the other work on a scalar. So they are computed again only after this
// many values, and before any value is called a spike.
constexpr size_t kMeasureEvery = 8;

double MedianOf(std::vector<double>& values) {
  const auto middle = values.begin() + (std::ssize(values) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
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

Breach Recovery(Reason reason, const std::string& tag) {
  Breach breach = {.reason = reason, .recovered = true, .verdict = {}, .tensor = {}};
  breach.tensor.set_name(tag);
  return breach;
}

}  // namespace

void SpikeDetector::Measure() {
  std::vector<double> values = window_;
  median_ = MedianOf(values);
  for (double& value : values) value = std::abs(value - median_);
  // Each term estimates a standard deviation. The second serves a tag that mostly holds one value
  // and often another, such as a count; the third, one that is smooth or constant.
  const double typical = 1.4826 * MedianOf(values);
  const auto high = values.begin() + (std::ssize(values) * 9 / 10) - 1;
  std::ranges::nth_element(values, high);
  spread_ = std::max({typical, *high / 1.645, 0.05 * std::abs(median_)});
}

std::optional<double> SpikeDetector::Observe(const Rule& rule, double value) {
  const auto jumps = [&] {
    const double limit = rule.factor * spread_;
    return (rule.direction != Rule::Direction::kDown && value - median_ > limit) ||
           (rule.direction != Rule::Direction::kUp && median_ - value > limit);
  };
  const size_t warm_up = std::min(kWarmUp, rule.window);
  bool spike = false;
  if (seen_ >= warm_up && ((seen_ - warm_up) % kMeasureEvery == 0 || jumps())) {
    Measure();
    spike = jumps();
  }
  // Count the spikes in a row. They must not shift the median before a rule has counted the streak.
  streak_ = spike ? streak_ + 1 : 0;
  if (spike && streak_ < rule.in_a_row) return median_;
  if (window_.size() < rule.window) window_.emplace_back();
  window_[seen_++ % rule.window] = value;
  return spike ? std::optional(median_) : std::nullopt;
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
    check.rule = FindRule(rules_, reason, run_, tag);
    if (check.rule != nullptr && check.rule->severity == Incident::SEVERITY_UNSPECIFIED) {
      check.rule = nullptr;
    }
    check.health.occurrences = is_held_(reason, tag) ? 1 : 0;
    if (check.rule != nullptr || check.health.occurrences > 0) {
      place->second.emplace_back(reason, std::move(check));
    }
  }
  return place->second;
}

void ValueMonitor::Observe(const v1::Record& record, OnBreach on_breach) {
  const bool scalar = record.has_scalar();
  // What is not finite is for the `nonfinite` rules.
  if (scalar ? !std::isfinite(record.scalar()) : record.histogram().num() == 0) return;
  if (tags_.size() >= kMaxTagsPerRun && !tags_.contains(record.tag())) return;
  const double low = scalar ? record.scalar() : record.histogram().min();
  const double high = scalar ? record.scalar() : record.histogram().max();
  const double value = scalar ? high : std::max(-low, high);

  for (auto& [reason, check] : ChecksOf(record.tag())) {
    std::optional<Complaint> complaint;
    if (check.rule != nullptr && reason == Incident::REASON_BOUND) {
      complaint = CheckBound(*check.rule, low, high);
    } else if (check.rule != nullptr) {
      if (const std::optional<double> median = check.spikes.Observe(*check.rule, value)) {
        complaint = {.value = value, .text = absl::StrFormat("a jump from about %.4g", *median)};
      }
    }
    // Track a breach as if it were a NaN, so that streaks and recovery work the same way.
    const std::optional<Finding> finding = Track(check.health, Reading::Of(complaint ? NAN : value),
                                                 record.step(), record.wall_time_unix_seconds());
    if (finding && finding->recovered) on_breach(Recovery(reason, record.tag()));
    if (!finding || !complaint || finding->streaks.back().length < check.rule->in_a_row) continue;

    Breach breach = {.reason = reason,
                     .recovered = false,
                     .verdict = VerdictOf(check.rule, Incident::SEVERITY_WARNING),
                     .tensor = {}};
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

void ValueMonitor::Settle(OnBreach on_breach) {
  for (auto& [tag, checks] : tags_) {
    for (auto& [reason, check] : checks) {
      if (RecoverIfFinite(check.health)) on_breach(Recovery(reason, tag));
    }
  }
}

}  // namespace summaryd
