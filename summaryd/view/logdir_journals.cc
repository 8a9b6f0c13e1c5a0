#include "summaryd/view/logdir_journals.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/story.h"

namespace summaryd {

v1::ListIncidentsResponse LogdirJournals::List(uint64_t known_version, Covers covers) {
  std::vector<const Folder*> seen;
  uint64_t version = 1;
  ForEachFolder({.root = logdir_, .relative = ""}, [&](const Location& location) {
    if (!covers(location.relative)) return true;
    Folder& folder = folders_[location.relative];
    if (const uint64_t size = SizeOfJournals(location.path()); size != folder.size) {
      JournalReader reader;
      // With no size, the next call tries again, and its version differs if that works.
      const bool is_read = reader.ReadFolder(RealDisk(), location);
      folder = {.size = is_read ? size : 0,
                .incidents = reader.Incidents(),
                .problems = reader.problems()};
    }
    version = StableHash(absl::StrCat(version, " ", folder.size, " ", location.relative)) | 1U;
    seen.push_back(&folder);
    return true;
  });
  v1::ListIncidentsResponse response;
  response.set_version(version);
  if (version == known_version) return response;
  // A copy of a run has the same ids.
  std::map<std::string, const v1::Incident*> latest;
  for (const Folder* folder : seen) {
    for (const std::string& problem : folder->problems)
      response.add_problems(Printable(problem, 1000));
    for (const v1::Incident& incident : folder->incidents) {
      const v1::Incident*& kept = latest[incident.id()];
      if (kept == nullptr || kept->revision() < incident.revision()) kept = &incident;
    }
  }
  std::multimap<double, const v1::Incident*> by_age;
  for (const auto& [id, incident] : latest)
    by_age.emplace(incident->opened_unix_seconds(), incident);
  for (const auto& [time, incident] : by_age) *response.add_incidents() = *incident;
  return response;
}

absl::StatusOr<std::string> LogdirJournals::Explain(const std::string& id, Covers covers) {
  const v1::ListIncidentsResponse listed = List(0, covers);
  const std::vector incidents(listed.incidents().begin(), listed.incidents().end());
  const auto matches = [start = absl::AsciiStrToLower(id)](const v1::Incident& incident) {
    return incident.id().starts_with(start);
  };
  const auto count = std::ranges::count_if(incidents, matches);
  if (count == 0) {
    return absl::NotFoundError(absl::StrFormat("no incident %s in %s; `summaryd alerts` lists them",
                                               Quoted(id), Printable(logdir_, 1000)));
  }
  if (count > 1)
    return Invalid("%d incidents start with %s; give more of the id", count, Quoted(id));
  return Story(*std::ranges::find_if(incidents, matches), incidents);
}

}  // namespace summaryd
