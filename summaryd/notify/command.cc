#include "summaryd/notify/command.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "runtime/base/posix.h"
#include "runtime/base/spawn.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

// The last line of a file.
std::string LastLine(const Fd& file) {
  std::string text(300, '\0');
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const ssize_t count =
      pread(file.get(), text.data(), text.size(), std::max<off_t>(size - std::ssize(text), 0));
  text.resize(std::max<ssize_t>(count, 0));
  absl::StripTrailingAsciiWhitespace(&text);
  return Printable(text.substr(text.rfind('\n') + 1), 300);
}

absl::Status Await(pid_t pid, Instant deadline, const std::atomic<bool>& cancel) {
  int result = 0;
  for (Duration pause = std::chrono::milliseconds(1); waitpid(pid, &result, WNOHANG) == 0;
       pause = std::min<Duration>(2 * pause, std::chrono::milliseconds(20))) {
    if (cancel || Now() >= deadline) {
      kill(-pid, SIGKILL);
      waitpid(pid, nullptr, 0);
      return absl::UnavailableError("it did not finish in time, and was killed");
    }
    std::this_thread::sleep_for(pause);
  }
  if (WIFEXITED(result) && WEXITSTATUS(result) == 0) return absl::OkStatus();
  return absl::UnavailableError(
      WIFEXITED(result) ? absl::StrFormat("it exited with status %d", WEXITSTATUS(result))
                        : absl::StrFormat("it died of signal %d", WTERMSIG(result)));
}

}  // namespace

Outcome RunCommand(const Receiver& receiver, const std::string& event, const std::string& input,
                   const std::atomic<bool>& cancel) {
  // Use files, because a full pipe could block either side.
  const Fd in(memfd_create("incident", MFD_CLOEXEC));
  const Fd out(memfd_create("output", MFD_CLOEXEC));
  Outcome outcome;
  absl::StatusOr<pid_t> pid;
  if (!out.valid() || pwrite(in.get(), input.data(), input.size(), 0) != std::ssize(input)) {
    pid = SystemError("make the input of", "the command");
  } else {
    Environment environment = receiver.environment;
    environment["SUMMARYD_EVENT"] = event;
    pid = Spawn({.argv = receiver.command,
                 .input = in.get(),
                 .output = out.get(),
                 .working_dir = receiver.working_dir,
                 .environment = std::move(environment)});
  }
  if (!pid.ok()) {
    outcome.status = absl::UnavailableError(pid.status().message());
    return outcome;
  }
  outcome.status = Await(*pid, Now() + receiver.timeout, cancel);
  const std::string words = LastLine(out);
  outcome.answer =
      outcome.status.ok() ? "exit status 0" + (words.empty() ? "" : ", " + words) : words;
  return outcome;
}

}  // namespace summaryd
