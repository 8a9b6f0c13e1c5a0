// The roster lists the streams that a command under `summaryd run` has opened. It outlasts their
// delivery, so that `run` can report the command's failure to the right run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace summaryd::spool {

// Names the roster's folder, which is in the spool. No part of the public surface.
inline constexpr const char* kRosterVariable = "_SUMMARYD_ROSTER";

// Does nothing unless this process is under `summaryd run`.
void AddToRoster(const std::string& stream_path);

struct RosterEntry {
  std::string header;  // A summaryd.v1.StreamHeader.
  int64_t last_step = 0;
  double alive_unix_seconds = 0;
  bool died = false;
  std::string exit;  // A summaryd.v1.Exit.
};

std::vector<RosterEntry> ReadRoster(const std::string& folder);

}  // namespace summaryd::spool
