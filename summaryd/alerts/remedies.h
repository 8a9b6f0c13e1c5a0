#pragma once

#include <string>
#include <vector>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// The usual cures for the incident's first cause, by its op if that is known and else by its place.
std::vector<std::string> Remedies(const v1::Incident& incident);

}  // namespace summaryd
