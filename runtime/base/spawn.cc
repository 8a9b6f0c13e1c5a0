#include "runtime/base/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

// Whether a shell in the working folder would find the program.
bool CanFind(const SpawnOptions& options) {
  const std::string& program = options.argv[0];
  const auto path = options.environment.find("PATH");
  std::string folders = path != options.environment.end() ? path->second : "/usr/bin:/bin";
  if (absl::StrContains(program, '/')) folders.clear();
  const std::vector<std::string> candidates = absl::StrSplit(folders, ':');
  return std::ranges::any_of(candidates, [&](const std::string& folder) {
    return access((std::filesystem::path(options.working_dir) / folder / program).c_str(), X_OK) ==
           0;
  });
}

}  // namespace

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::vector<std::string> VariablesOf(const Environment& environment) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(absl::StrCat(name, "=", value));
  return variables;
}

std::vector<int> OtherDescriptors() {
  std::vector<int> descriptors;
  for (const std::string& name :
       ListDirectory("/proc/self/fd").value_or(std::vector<std::string>())) {
    const auto fd = static_cast<int>(ParseUnsigned(name).value_or(0));
    if (fd > STDERR_FILENO) descriptors.push_back(fd);
  }
  return descriptors;
}

absl::StatusOr<pid_t> Spawn(SpawnOptions options) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (const int given = fd == STDIN_FILENO ? options.input : options.output; given >= 0) {
      posix_spawn_file_actions_adddup2(&files, given, fd);
    } else {
      posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);
    }
  }
  if (options.errors >= 0) posix_spawn_file_actions_adddup2(&files, options.errors, STDERR_FILENO);
  for (const int fd : OtherDescriptors()) posix_spawn_file_actions_addclose(&files, fd);
  if (!options.working_dir.empty()) {  // In glibc 2.28, posix_spawn cannot change the folder.
    if (!CanFind(options)) return SystemError("start", Printable(options.argv[0], 600));
    options.argv.insert(options.argv.begin(), {"/bin/sh", "-c", R"(cd "$1" && shift && exec "$@")",
                                               "summaryd", options.working_dir});
  }
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, (options.keep_terminal ? 0 : POSIX_SPAWN_SETSID) |
                                            POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::vector<char*> argv = NullTerminated(options.argv);
  std::vector<std::string> variables = VariablesOf(options.environment);
  const std::vector<char*> environment = NullTerminated(variables);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, argv[0], &files, &attributes, argv.data(), environment.data());
  if (error != 0) return SystemError("start", Printable(options.argv[0], 600), error);
  return pid;
}

}  // namespace summaryd
