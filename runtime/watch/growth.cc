#include "runtime/watch/growth.h"

#include <algorithm>
#include <map>
#include <span>

namespace summaryd {
namespace {

constexpr size_t kMaxLeadUp = 6;
constexpr double kNotableGrowth = 10;
constexpr double kGrowthSinceStart = 1000;

// The histories that have grown by at least that factor, with the most grown first.
std::vector<Growth> Grown(std::vector<Growth> histories, double factor) {
  std::vector<std::pair<double, Growth>> grown;
  for (Growth& history : histories) {
    const std::span<const Sample> recent = history.recent;
    if (recent.empty() || history.subject == Subject::kInner) continue;
    const double usual =
        std::ranges::max(recent.first((recent.size() + 2) / 3), {}, &Sample::value).value;
    const double latest = recent.back().value;
    if (usual != 0 && latest >= factor * usual)
      grown.emplace_back(latest / usual, std::move(history));
  }
  std::ranges::sort(grown, std::greater(), &std::pair<double, Growth>::first);
  histories.clear();
  for (auto& [growth, history] : grown) histories.push_back(std::move(history));
  return histories;
}

}  // namespace

std::vector<Growth> LeadUpToHarm(std::vector<Growth> histories) {
  // Take two of each subject at most, or the gradients alone would fill the list.
  std::multimap<Subject, Growth> chosen;
  for (Growth& entry : Grown(std::move(histories), kNotableGrowth)) {
    const Subject subject = entry.subject;
    if (chosen.size() < kMaxLeadUp && chosen.count(subject) < 2)
      chosen.emplace(subject, std::move(entry));
  }
  std::vector<Growth> lead_up;
  lead_up.reserve(chosen.size());
  for (auto& [subject, entry] : chosen) lead_up.push_back(std::move(entry));
  return lead_up;
}

std::vector<Growth> LeadUpToSpike(std::vector<Growth> histories) {
  std::vector<Growth> grown = Grown(std::move(histories), 1);
  std::erase_if(grown, [](const Growth& entry) { return entry.subject != Subject::kGradient; });
  grown.resize(std::min(grown.size(), kMaxLeadUp));
  return grown;
}

std::optional<Growth> Divergence(const std::vector<Past>& pasts) {
  for (const Subject subject : {Subject::kWeight, Subject::kOutput, Subject::kLoss}) {
    // A bias grows from about 0 in any run, so only the largest tensors are compared.
    const Past* largest = nullptr;
    double largest_first = 0;
    double largest_recent = 0;
    for (const Past& past : pasts) {
      const std::vector<Sample>& recent = past.growth.recent;
      if (past.growth.subject != subject || recent.empty()) continue;
      if (largest == nullptr || recent.back().value > largest->growth.recent.back().value)
        largest = &past;
      largest_first = std::max(largest_first, std::abs(past.first.value));
      largest_recent = std::max(largest_recent, recent.front().value);
    }
    if (largest == nullptr || largest_first == 0) continue;
    // A policy's loss, or a weight that begins at 0, grows by any factor in a healthy run.
    largest_first = std::max(largest_first, subject == Subject::kWeight ? 0.1 : 1.0);
    const std::vector<Sample>& recent = largest->growth.recent;
    const Sample latest = recent.back();
    // An output or a loss also moves with its batch, so it must have grown further, step by step.
    const double factor = subject == Subject::kWeight ? kNotableGrowth : kNotableGrowth * 10;
    const bool has_risen = subject == Subject::kWeight ||
                           (recent.size() > 2 && recent[recent.size() - 2].value >
                                                     kNotableGrowth * recent.front().value);
    const bool is_recent =
        has_risen && latest.value >= factor * std::max(largest_recent, largest_first);
    const bool is_lasting =
        largest_recent >= kGrowthSinceStart * largest_first && latest.value > largest_recent;
    if (is_recent || is_lasting) {
      return Growth{.name = largest->growth.name,
                    .subject = subject,
                    .recent = {is_lasting ? largest->first : recent.front(), latest}};
    }
  }
  return std::nullopt;
}

}  // namespace summaryd
