#include <filesystem>
#include <iostream>

#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/render.h"
#include "summaryd/cli/commands.h"

namespace summaryd::cli {
namespace {

namespace fs = std::filesystem;

// Follows no symlink below the logdir, since the daemon writes through none.
void ReadTree(const Location& location, JournalReader& reader) {
  reader.ReadFolder(RealDisk(), location);
  std::error_code error;  // ReadFolder() has reported a folder that cannot be listed.
  for (fs::directory_iterator entry(location.path(), error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code gone;
    if (!entry->is_symlink(gone) && entry->is_directory(gone)) {
      ReadTree(location.Below(entry->path().filename()), reader);
    }
  }
}

}  // namespace

int Alerts(const std::string& logdir, bool json) {
  if (const auto names = ListDirectory(logdir); !names.ok()) return Fail(names.status());
  JournalReader reader;
  ReadTree({.root = logdir, .relative = ""}, reader);
  for (const std::string& problem : reader.problems()) Tell("warning: " + problem);
  const std::vector<v1::Incident> incidents = reader.Incidents();
  if (json) {
    std::cout << ToJson(incidents) << '\n';
    return 0;
  }
  for (const v1::Incident& incident : incidents) std::cout << Report(incident);
  if (incidents.empty()) std::cout << "No incidents in " << logdir << ".\n";
  return 0;
}

}  // namespace summaryd::cli
