#include <iostream>

#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/render.h"
#include "summaryd/cli/commands.h"

namespace summaryd::cli {

int Alerts(const std::string& logdir, bool json) {
  if (const auto names = ListDirectory(logdir); !names.ok()) return Fail(names.status());
  JournalReader reader;
  ForEachFolder({.root = logdir, .relative = ""}, [&](const Location& folder) {
    reader.ReadFolder(RealDisk(), folder);
    return true;
  });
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
