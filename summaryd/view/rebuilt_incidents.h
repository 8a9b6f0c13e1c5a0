#pragma once

#include <map>
#include <string>
#include <vector>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/follow/source.h"

namespace summaryd {

// The incidents of a run whose journal is missing, from the findings and exits in its event files.
// The run's own rules are not known, so the default ones apply. Not thread-safe.
class RebuiltIncidents {
 public:
  // Reads what is new in one folder's files, which are in the order of their names.
  void Read(Source& source, const std::vector<SourceFile>& files);

  std::vector<v1::Incident> Incidents() const;

 private:
  struct FileState {
    FrameScanner scanner;
    uint64_t stream_id = 0;  // The last that an event named.
  };

  void Observe(const Event& event, FileState& file);

  std::map<std::string, FileState> files_;  // By path.
  std::map<uint64_t, v1::StreamHeader> streams_;
  IncidentBook book_;
};

}  // namespace summaryd
