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
constexpr double kLeastSpread = 0.05;  // Of the median.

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

double SpikeDetector::Spread() const {
  std::vector<double> deviations = sorted_;
  for (double& value : deviations) value = std::abs(value - Median());
  std::ranges::sort(deviations);
  // Each term estimates a standard deviation. The second serves a tag that mostly holds one value
  // and often another, such as a count; the third, one that is smooth or constant.
  return std::max({1.4826 * deviations[deviations.size() / 2],
                   deviations[(deviations.size() * 9 / 10) - 1] / 1.645,
                   kLeastSpread * std::abs(Median())});
}

bool SpikeDetector::Jumps(const Rule& rule, double value, double spread) const {
  const double limit = rule.factor * spread;
  return (rule.direction != Rule::Direction::kDown && value - Median() > limit) ||
         (rule.direction != Rule::Direction::kUp && Median() - value > limit);
}

bool SpikeDetector::MayBeSpike(const Rule& rule, double value) const {
  if (sorted_.size() < std::min(kWarmUp, rule.window)) return false;
  // Half of the values are at least as far from the median as the nearer quartile is.
  const size_t middle = sorted_.size() / 2;
  const double nearer = std::min(Median() - sorted_[middle - (middle / 2)],
                                 sorted_[middle + (middle / 2)] - Median());
  return Jumps(rule, value, std::max(nearer, kLeastSpread * std::abs(Median())));
}

void SpikeDetector::Add(const Rule& rule, double value) {
  streak_ = 0;
  Remember(rule, value);
}

void SpikeDetector::Remember(const Rule& rule, double value) {
  if (window_.size() < rule.window) {
    window_.push_back(value);
  } else {
    sorted_.erase(std::ranges::lower_bound(sorted_, std::exchange(window_[oldest_], value)));
    if (++oldest_ == window_.size()) oldest_ = 0;
  }
  sorted_.insert(std::ranges::lower_bound(sorted_, value), value);
}

std::optional<double> SpikeDetector::Observe(const Rule& rule, double value) {
  if (!MayBeSpike(rule, value) || !Jumps(rule, value, Spread())) {
    Add(rule, value);
    return std::nullopt;
  }
  const double median = Median();
  // Spikes in a row must not shift the median before a rule has counted the streak.
  if (++streak_ >= rule.in_a_row) Remember(rule, value);
  return median;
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
  if (!scalar && record.histogram().num() == 0) return;
  if (tags_.size() >= kMaxTagsPerRun && !tags_.contains(record.tag())) return;
  const double low = scalar ? record.scalar() : record.histogram().min();
  const double high = scalar ? record.scalar() : record.histogram().max();
  const double value = scalar ? high : std::max(-low, high);
  if (!std::isfinite(low) || !std::isfinite(high)) return;  // That is for the `nonfinite` rules.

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

bool ValueMonitor::TryObserve(const PlainScalar& scalar, absl::FunctionRef<bool()> store) {
  const auto checks = tags_.find(absl::string_view(scalar.tag.data(), scalar.tag.size()));
  if (checks == tags_.end() || !std::isfinite(scalar.value)) return false;
  for (const auto& [reason, check] : checks->second) {
    if (check.health.occurrences > 0) return false;
    if (check.rule == nullptr) continue;
    if (reason == Incident::REASON_BOUND
            ? CheckBound(*check.rule, scalar.value, scalar.value).has_value()
            : check.spikes.MayBeSpike(*check.rule, scalar.value))
      return false;
  }
  if (!store()) return false;
  for (auto& [reason, check] : checks->second) {
    if (check.rule != nullptr && reason == Incident::REASON_SPIKE)
      check.spikes.Add(*check.rule, scalar.value);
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
