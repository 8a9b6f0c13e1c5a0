// Keeps the secrets of a command line out of what is stored in a run and sent to receivers.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace summaryd {

// The parts of a file whose parts each end with a NUL, such as /proc/self/cmdline.
std::vector<std::string> ReadWords(const std::string& path);

// Replaces with "***" each value that `words` give to a name that suggests a secret, as in
// `HF_TOKEN=x` or `--api-key x`. A word may be a whole command, as after `bash -c`.
std::string MaskArguments(std::string_view text, const std::vector<std::string>& words);

// Names a command by its program and its script. Any other word may be a secret.
std::string NameOfCommand(const std::vector<std::string>& words);

}  // namespace summaryd
