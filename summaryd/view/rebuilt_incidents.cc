#include "summaryd/view/rebuilt_incidents.h"

namespace summaryd {

void RebuiltIncidents::Read(Source& source, const std::vector<SourceFile>& files) {
  // `summaryd check` reports what cannot be read.
  for (const SourceFile& file : files) {
    FileState& state = files_[file.path];
    ReadEvents(source, file, state.scanner, [&](const Event& event, uint64_t, uint64_t) {
      Observe(event, state);
    }).IgnoreError();
  }
}

std::vector<v1::Incident> RebuiltIncidents::Incidents() const {
  std::vector<v1::Incident> incidents;
  for (const v1::Incident& incident : book_.index().incidents()) {
    if (incident.severity() != v1::Incident::SEVERITY_UNSPECIFIED) incidents.push_back(incident);
  }
  return incidents;
}

void RebuiltIncidents::Observe(const Event& event, FileState& file) {
  if (event.stream_id != 0) file.stream_id = event.stream_id;
  if (v1::StreamHeader header;
      !event.stream.empty() && header.ParseFromString(std::string(event.stream))) {
    book_.jobs().Connect(streams_[header.stream_id()] = header, event.wall_time_unix_seconds);
  }
  v1::Record fact;
  if (event.fact.empty() || !fact.ParseFromString(std::string(event.fact)) ||
      !(fact.has_finding() || fact.has_exit()))
    return;
  v1::StreamHeader& stream = streams_[file.stream_id];
  stream.set_stream_id(file.stream_id);
  book_.Apply(stream, fact, /*rules=*/{});
}

}  // namespace summaryd
