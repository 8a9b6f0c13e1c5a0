// Reads and names a command line.
#pragma once

#include <string>
#include <vector>

namespace summaryd {

// The parts of a file whose parts each end with a NUL, such as /proc/self/cmdline.
std::vector<std::string> ReadWords(const std::string& path);

// Names a command by its program and its script. Any other word may be a secret.
std::string NameOfCommand(const std::vector<std::string>& words);

}  // namespace summaryd
