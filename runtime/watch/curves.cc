#include "runtime/watch/curves.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/names.h"

namespace summaryd {
namespace {

// An interval grows by one step after each this many steps.
constexpr uint64_t kStepsPerLongerInterval = 100;
// An interval ends after this long, and the first points wait this long.
constexpr double kPatienceSeconds = 10;
constexpr double kSecondsBetweenMemoryReads = 0.1;
constexpr size_t kMaxOptimizers = 4;
constexpr double kBytesPerMb = 1 << 20;

// getrusage() would count the peak of the process that started this one.
double HostPeakBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return 1024 * std::strtod(line.c_str() + 6, nullptr);
  }
  return 0;
}

// Such as " train batch time " for "train/BatchTime".
std::string WordsOf(std::string_view tag) {
  std::string words = " ";
  for (const char c : tag) {
    if (absl::ascii_isupper(c) && absl::ascii_islower(words.back())) words += ' ';
    words += absl::ascii_isalpha(c) ? c : ' ';
  }
  return absl::AsciiStrToLower(words) + " ";
}

}  // namespace

std::optional<Curves::Kind> CurveOf(std::string_view tag) {
  using enum Curves::Kind;
  const std::string words = WordsOf(tag);
  const auto has = [&](auto... any) {
    return ((words.find(absl::StrCat(" ", any, " ")) != std::string::npos) || ...);
  };
  if (has("val", "valid", "validation", "eval", "evaluation", "test", "dev", "best"))
    return std::nullopt;
  if (IsLossTag(tag) && !has("scale", "scaler", "weight")) return kLoss;
  if (has("lr", "learning rate")) return kLearningRate;
  if (has("mem", "memory", "rss", "vram")) return kMemory;
  if (!has("time", "seconds", "sec", "secs", "ms", "duration", "wait")) return std::nullopt;
  if (has("data", "loader", "dataloader")) return kDataShare;
  if (has("step", "steps", "iter", "iteration", "batch")) return kStepTime;
  return std::nullopt;
}

void Curves::Mean::Add(double value) {
  if (!std::isfinite(value)) return;
  sum += value;
  ++count;
}

void Curves::Add(const EndedStep& step) {
  if (log_every_ == 0 || (!step.updated && step.sizes.empty())) return;
  // A watch counts from 0 until it has seen how a resumed script numbers its steps.
  if (!script_kinds_ && steps_ > 1 && std::cmp_equal(last_step_, steps_ - 1) &&
      step.number > last_step_ + 1) {
    for (Point& point : points_) point.step += step.number - last_step_ - 1;
  }
  const auto add = [](std::vector<Mean>& means, size_t optimizer, double value) {
    if (optimizer >= kMaxOptimizers) return;
    means.resize(std::max(means.size(), optimizer + 1));
    means[optimizer].Add(value);
  };
  for (size_t i = 0; i < step.sizes.size(); ++i) add(interval_.losses, i, step.sizes[i].loss);
  for (size_t i = 0; i < step.learning_rates.size(); ++i)
    add(interval_.learning_rates, i, step.learning_rates[i]);
  if (steps_ == 0) {
    first_unix_seconds_ = step.unix_seconds;
  } else if (step.unix_seconds > last_unix_seconds_) {
    interval_.seconds.Add(step.unix_seconds - last_unix_seconds_);
    interval_.data_seconds.Add(step.data_seconds.value_or(NAN));
  }
  last_step_ = step.number;
  last_unix_seconds_ = step.unix_seconds;
  has_waited_ |= step.unix_seconds - first_unix_seconds_ >= kPatienceSeconds;
  const uint64_t length = std::min(log_every_, 1 + (steps_++ / kStepsPerLongerInterval));
  if (++interval_.steps >= length || interval_.seconds.sum >= kPatienceSeconds) EndInterval();
}

void Curves::EndInterval() {
  const Interval interval = std::exchange(interval_, {});
  if (interval.steps == 0) return;
  AddPoints(Kind::kLoss, "loss", interval.losses);
  AddPoints(Kind::kLearningRate, "learning_rate", interval.learning_rates);
  if (interval.seconds.count > 0)
    AddPoint(Kind::kStepTime, "step_seconds", interval.seconds.value());
  if (interval.data_seconds.count > 0) {
    AddPoint(Kind::kDataShare, "data_wait_share",
             std::clamp(interval.data_seconds.sum / interval.seconds.sum, 0.0, 1.0));
  }
  if (std::abs(last_unix_seconds_ - host_peak_unix_seconds_) >= kSecondsBetweenMemoryReads) {
    host_peak_bytes_ = HostPeakBytes();
    host_peak_unix_seconds_ = last_unix_seconds_;
  }
  if (host_peak_bytes_ > 0)
    AddPoint(Kind::kMemory, "peak_memory_mb", host_peak_bytes_ / kBytesPerMb);
  if (device_peak_bytes_ > 0)
    AddPoint(Kind::kMemory, "peak_device_memory_mb", device_peak_bytes_ / kBytesPerMb);
}

void Curves::AddPoint(Kind kind, std::string name, double value) {
  points_.push_back({.kind = kind,
                     .tag = "watch/" + std::move(name) + suffix_,
                     .step = last_step_,
                     .unix_seconds = last_unix_seconds_,
                     .value = value});
}

void Curves::AddPoints(Kind kind, const std::string& name, std::span<const Mean> by_optimizer) {
  for (size_t i = 0; i < by_optimizer.size(); ++i) {
    const Mean& mean = by_optimizer[i];
    // Optimizers that share a loss or a learning rate share its curve.
    if (mean.count == 0 || (i > 0 && mean.sum == by_optimizer[0].sum)) continue;
    AddPoint(kind, i == 0 ? name : absl::StrCat(name, "_", i + 1), mean.value());
  }
}

std::vector<Curves::Point> Curves::Take(absl::FunctionRef<std::vector<std::string>()> script_tags) {
  if (points_.empty()) return {};
  if (!script_kinds_) {
    script_kinds_.emplace();
    for (const std::string& tag : script_tags()) {
      const std::optional<Kind> kind = CurveOf(tag);
      if (kind && std::ranges::count(*script_kinds_, *kind) == 0) script_kinds_->push_back(*kind);
    }
  }
  std::erase_if(points_, [&](const Point& point) {
    return std::ranges::count(*script_kinds_, point.kind) > 0;
  });
  return std::exchange(points_, {});
}

}  // namespace summaryd
