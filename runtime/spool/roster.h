// The roster lists the streams that a command under `summaryd run` has opened. It outlasts their
// delivery, so that `run` can report the command's failure to the right run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/spool/format.h"
#include "runtime/spool/shared_memory.h"

namespace summaryd::spool {

// Names the roster's folder, which is in the spool. No part of the public surface.
inline constexpr const char* kRosterVariable = "_SUMMARYD_ROSTER";

// Does nothing unless this process is under `summaryd run`.
void AddToRoster(const std::string& stream_path);

// Notes that this process is exiting with status 0. Returns false if no `summaryd run` will read
// that.
bool AddSuccessToRoster();
bool HasSucceeded(const std::string& folder, uint32_t pid);

struct RosterEntry {
  StreamControl& control() const { return mapping.As<StreamControl>(); }

  std::string header;  // A summaryd.v1.StreamHeader.
  Mapping mapping;
};

std::vector<RosterEntry> ReadRoster(const std::string& folder);

}  // namespace summaryd::spool
