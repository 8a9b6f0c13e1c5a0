#pragma once

#include <span>
#include <string>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// What `summaryd explain` prints. Those of `others` that are of the same job are mentioned.
std::string Story(const v1::Incident& incident, std::span<const v1::Incident> others);

}  // namespace summaryd
