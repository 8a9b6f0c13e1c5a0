#include "summaryd/events/event_file_name.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kOurMark = ".summaryd.";

}  // namespace

bool IsEventFile(std::string_view name) { return name.find("tfevents") != std::string_view::npos; }

bool IsOurEventFile(std::string_view name) {
  return IsEventFile(name) && name.find(kOurMark) != std::string_view::npos;
}

std::string NextEventFileName(const std::vector<std::string>& existing, int64_t unix_seconds,
                              std::string_view host, std::string_view suffix) {
  std::string last;
  uint64_t ours = 0;
  for (const std::string& name : existing) {
    if (IsEventFile(name)) last = std::max(last, name);
    if (IsOurEventFile(name)) ++ours;
  }
  const auto now = static_cast<uint64_t>(unix_seconds);
  const uint64_t last_seconds =
      last.starts_with(kPrefix) ? ParseUnsigned(last.substr(kPrefix.size(), 10)).value_or(0) : 0;
  for (const uint64_t seconds : {now, last_seconds, last_seconds + 1}) {
    std::string name = absl::StrFormat("%s%010d.%s%s%06d%s", kPrefix, seconds, host.substr(0, 64),
                                       kOurMark, ours, suffix);
    if (name > last) return name;
  }
  // Another writer's file has a name of another form. Only a longer name is sure to sort after it.
  const std::string stem = last.substr(0, last.rfind(kOurMark));
  const std::string name = absl::StrFormat("%s%s%06d", stem, kOurMark, ours);
  return name > last ? name : absl::StrFormat("%s%s%06d", last, kOurMark, ours);
}

}  // namespace summaryd
