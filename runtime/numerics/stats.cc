#include "runtime/numerics/stats.h"

#include <array>
#include <vector>

#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

std::string ListKinds(const Counts& counts, bool with_numbers) {
  const std::array<std::pair<uint64_t, const char*>, 3> kinds = {
      {{counts.nan, "NaN"}, {counts.pos_inf, "+Inf"}, {counts.neg_inf, "-Inf"}}};
  std::vector<std::string> parts;
  for (const auto& [count, kind] : kinds) {
    if (count > 0) parts.push_back(with_numbers ? absl::StrFormat("%d %s", count, kind) : kind);
  }
  if (parts.size() == 3) return parts[0] + ", " + parts[1] + " and " + parts[2];
  if (parts.size() == 2) return parts[0] + " and " + parts[1];
  return parts.empty() ? "NaN or Inf" : parts[0];
}

}  // namespace

std::string DescribeKinds(const Counts& counts) { return ListKinds(counts, false); }

std::string Describe(const Counts& counts) {
  return absl::StrFormat("%s of %d", counts.kinds() == 0 ? "none" : ListKinds(counts, true),
                         counts.size);
}

std::string DescribeBadValue(std::string_view tag, const Counts& counts, int64_t step,
                             std::string_view run) {
  const std::string where =
      absl::StrFormat("%s at step %d", run.empty() ? "" : " in run " + Quoted(run), step);
  if (counts.size == 1) return Quoted(tag) + " is " + DescribeKinds(counts) + where;
  return DescribeKinds(counts) + where + ": " + Quoted(tag) + " has " + Describe(counts);
}

}  // namespace summaryd
