#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"

namespace summaryd {

// NOLINTBEGIN(readability-redundant-member-init): callers name only the fields that they need.
struct SpawnOptions {
  std::vector<std::string> argv;  // The program, which is looked for on PATH, and its arguments.
  int input = -1;                 // For stdin. Default: /dev/null.
  int output = -1;                // For stdout and stderr. Default: /dev/null.
  std::string working_dir = {};   // Default: this process's.
  Environment environment = OwnEnvironment();
  int errors = -1;             // For stderr. Default: as stdout.
  bool keep_terminal = false;  // It stays in our session and process group.
};
// NOLINTEND(readability-redundant-member-init)

// The forms that exec takes.
std::vector<char*> NullTerminated(std::vector<std::string>& words);
std::vector<std::string> VariablesOf(const Environment& environment);

// This process's descriptors but for stdin, stdout and stderr, for a child to close. glibc 2.28 has
// no closefrom().
std::vector<int> OtherDescriptors();

// Starts a program in a session of its own, with none of our other descriptors, signal masks or
// ignored signals. The caller waits for it.
absl::StatusOr<pid_t> Spawn(SpawnOptions options);

}  // namespace summaryd
