#pragma once

#include <memory>
#include <string>

#include "summaryd/follow/source.h"

namespace summaryd {

// Reads through one `ssh HOST sh`, and needs only the shell, find, stat, dd and head there.
std::unique_ptr<Source> NewSshSource(std::string host, std::string folder, SourceOptions options);

}  // namespace summaryd
