#pragma once

#include <span>
#include <string>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Returns the text that `summaryd explain` prints. It mentions those of `others` that are of the
// same job.
std::string Story(const v1::Incident& incident, std::span<const v1::Incident> others);

}  // namespace summaryd
