#include "runtime/watch/growth.h"

#include <algorithm>
#include <map>
#include <span>

namespace summaryd {
namespace {

constexpr size_t kMaxLeadUp = 6;
constexpr double kNotableGrowth = 10;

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

}  // namespace summaryd
