#include "runtime/watch/skips.h"

#include <cmath>
#include <utility>

namespace summaryd {
namespace {

constexpr const char* kTag = "watch/skipped";
// Each report is an entry in the journal. So after the first ones, skips are reported together.
constexpr uint64_t kPromptReports = 100;
constexpr double kSecondsBetweenReports = 10;

}  // namespace

void SkipCounter::Dropped(const Skips& skips, const TaggedFinding& cause,
                          std::vector<TaggedFinding>& out) {
  unreported_.step = cause.step;
  unreported_.unix_seconds = cause.unix_seconds;
  unreported_.finding.skips.for_damage += skips.for_damage;
  unreported_.finding.skips.for_spikes += skips.for_spikes;
  if (in_a_row_ == 0) {
    stall_ = cause;
    if (stall_.tag.empty()) stall_.tag = kTag;
    stall_.finding.occurrences = 1;
    stall_.finding.harm = Harm::kStalled;
    stall_.finding.without_scaler = true;
  }
  const bool stalls = in_a_row_ == kMaxSkips - 1;
  if (in_a_row_ < kMaxSkips) ++in_a_row_;
  if (stalls || reports_ < kPromptReports ||
      std::abs(cause.unix_seconds - reported_unix_seconds_) >= kSecondsBetweenReports) {
    Report(out);
  }
  if (!stalls) return;
  stall_.unix_seconds = cause.unix_seconds;  // Its incident opens now, after that of the cause.
  out.emplace_back(stall_).finding.skips.for_damage = kMaxSkips;
}

void SkipCounter::Updated(int64_t step, double unix_seconds, std::vector<TaggedFinding>& out) {
  if (in_a_row_ == kMaxSkips || unix_seconds - reported_unix_seconds_ >= kSecondsBetweenReports)
    Report(out);
  if (std::exchange(in_a_row_, 0) < kMaxSkips) return;
  stall_.step = step;
  stall_.unix_seconds = unix_seconds;
  stall_.finding.recovered = true;
  out.push_back(stall_);
}

void SkipCounter::Report(std::vector<TaggedFinding>& out) {
  if (unreported_.finding.skips.total() == 0) return;
  ++reports_;
  reported_unix_seconds_ = unreported_.unix_seconds;
  unreported_.tag = kTag;
  unreported_.finding.harm = Harm::kNone;
  out.push_back(std::exchange(unreported_, {}));
}

}  // namespace summaryd
