// What a run records of where it came from.
#pragma once

#include <string>

namespace summaryd {

// The commit of the git repository that holds `folder`, or an empty string. It reads a few small
// files, and starts no process.
std::string GitCommitAt(const std::string& folder);

// Markdown with this process's command line, whose secrets are masked, its commit and its host.
std::string RunInfo();

}  // namespace summaryd
