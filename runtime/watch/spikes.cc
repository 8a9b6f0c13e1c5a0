#include "runtime/watch/spikes.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr size_t kWindow = 128;
constexpr size_t kWarmUp = 32;
constexpr double kSpreads = 6;
// An outlier is this many times as far out as a spike must be. The detector learns the smaller
// spikes, and so adapts to values with a long tail.
constexpr double kOutlierTimes = 2;
// This many outliers among the last kWarmUp values are a new level.
constexpr int kNewLevelOutliers = 16;
// This many outliers in the window are a second level, as of a mix of easy and hard batches. Fewer
// will do where the other values are constant, since those teach the model nothing.
constexpr int kSecondLevelOutliers = 20;
constexpr int kSecondLevelOutliersIfFlat = 4;
// A second level is at most this many times the median, or twice the largest value so far.
constexpr double kHighestSecondLevel = 100;
// While the zeros leave too few values for the detector, a spike is this many times the largest of
// at least kFewestValues.
constexpr double kEarlySpikeFactor = 20;
constexpr size_t kFewestValues = 3;

// After this many spikes, one is reported each minute at most. Its batch is then saved only if it
// is twice as high as any before.
constexpr uint64_t kPromptSpikes = 10;
constexpr double kSecondsBetweenSpikes = 60;

}  // namespace

SpikeWindow::SpikeWindow(double least_rise)
    : detector_({.factor = kSpreads,
                 .window = kWindow,
                 .warm_up = kWarmUp,
                 .least_spread = least_rise / kSpreads,
                 .counts_rare_values = true}) {}

std::optional<Spike> SpikeWindow::Test(double value) const {
  if (value == 0 || !std::isfinite(value)) return std::nullopt;
  if (detector_.size() >= kWarmUp) return detector_.Test(value);
  const bool can_judge = zeros_ + nonzeros_ >= kWarmUp && detector_.size() >= kFewestValues;
  if (!can_judge || value <= kEarlySpikeFactor * largest_) return std::nullopt;
  return Spike{.value = value, .usual = detector_.median()};
}

void SpikeWindow::Add(double value) {
  if (!std::isfinite(value)) return;
  // A 0 is a batch with nothing to learn. It says nothing of how large the other batches' values
  // are.
  if (value == 0) {
    ++zeros_;
    return;
  }
  const bool is_outlier =
      (detector_.size() >= kWarmUp ? detector_.Test(value, kOutlierTimes) : Test(value))
          .has_value();
  ++nonzeros_;
  if (!is_outlier) return Learn(value);

  outliers_.push_back({.value = value, .position = nonzeros_});
  while (nonzeros_ - outliers_.front().position >= kWindow) outliers_.pop_front();
  LearnIfMany(kNewLevelOutliers,
              [&](const Outlier& outlier) { return nonzeros_ - outlier.position < kWarmUp; });
  const double highest = std::max(kHighestSecondLevel * std::abs(detector_.median()), 2 * largest_);
  LearnIfMany(detector_.is_flat() ? kSecondLevelOutliersIfFlat : kSecondLevelOutliers,
              [&](const Outlier& outlier) { return outlier.value <= highest; });
}

void SpikeWindow::Learn(double value) {
  detector_.Add(value);
  largest_ = std::max(largest_, std::abs(value));
}

void SpikeWindow::LearnIfMany(int count, absl::FunctionRef<bool(const Outlier&)> matches) {
  if (std::ranges::count_if(outliers_, matches) < count) return;
  for (const Outlier& outlier : outliers_) {
    if (matches(outlier)) Learn(outlier.value);
  }
  std::erase_if(outliers_, matches);
}

bool SpikeReporter::IsSpike(size_t optimizer, const UpdateSizes& sizes) const {
  return optimizer < windows_.size() &&
         (windows_[optimizer].loss.Test(sizes.loss) ||
          windows_[optimizer].gradient_norm.Test(sizes.gradient_norm));
}

std::optional<TaggedFinding> SpikeReporter::Follow(const EndedStep& step,
                                                   SaveEvidence save_evidence) {
  windows_.resize(std::max(windows_.size(), step.sizes.size()));
  std::optional<Spike> spike;
  bool is_loss = false;
  for (size_t i = 0; i < step.sizes.size(); ++i) {
    const auto& [loss, gradient_norm] = step.sizes[i];
    if (const auto found = windows_[i].loss.Test(loss); found && !is_loss) {
      spike = found;
      is_loss = true;
    }
    if (!spike) spike = windows_[i].gradient_norm.Test(gradient_norm);
    windows_[i].loss.Add(loss);
    windows_[i].gradient_norm.Add(gradient_norm);
  }
  const bool was_spiking = is_spiking();
  steps_since_spike_ = spike ? 0 : std::min(steps_since_spike_ + 1, kSpikeSteps);
  if (!was_spiking) reported_in_a_row_ = 0;
  if (!spike) return std::nullopt;
  const double height = (spike->value - spike->usual) / std::abs(spike->usual);
  const bool is_highest = height > 2 * highest_spike_;
  const bool is_prompt = spikes_reported_ < kPromptSpikes;
  const bool is_due = step.unix_seconds - spike_reported_unix_seconds_ >= kSecondsBetweenSpikes;
  if (!is_highest && (was_spiking || !(is_prompt || is_due))) return std::nullopt;
  ++spikes_reported_;
  spike_reported_unix_seconds_ = step.unix_seconds;

  Finding finding;
  finding.harm = Harm::kNone;
  finding.spike = spike;
  finding.occurrences = ++reported_in_a_row_;
  finding.attempt = step.attempt;
  Watched& watched = finding.watched.emplace();
  watched.subject = Subject::kLoss;
  watched.phase = is_loss ? Phase::kLoss : Phase::kBackward;
  if (is_prompt || is_highest) watched.evidence = RepairUtf8(save_evidence());
  highest_spike_ = std::max(highest_spike_, height);
  return TaggedFinding{.tag = is_loss ? "loss" : "gradient norm",
                       .step = step.number,
                       .unix_seconds = step.unix_seconds,
                       .finding = std::move(finding)};
}

}  // namespace summaryd
