// Incidents for people and for programs.
#pragma once

#include <string>
#include <vector>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Severity, run, cause and id in one line, for stderr and logs.
std::string AlertLine(const v1::Incident& incident);

// The same for TensorBoard's Text tab.
std::string AlertMarkdown(const v1::Incident& incident);

// Several lines, for `summaryd alerts`.
std::string Report(const v1::Incident& incident);

// The public JSON forms: one object on one line, and an indented array.
std::string ToJson(const v1::Incident& incident);
std::string ToJson(const std::vector<v1::Incident>& incidents);

}  // namespace summaryd
