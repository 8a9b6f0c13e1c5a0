#include "summaryd/cli/child.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "runtime/base/clock.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/spool/preemption.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd::cli {
namespace {

constexpr std::array kPassedOn = {SIGHUP,  SIGINT,  SIGQUIT,  SIGTERM, SIGUSR1,
                                  SIGUSR2, SIGALRM, SIGWINCH, SIGXCPU};

// Tells whether a signal went to our whole process group, as one from the terminal does. The
// command has then received it already, and a second would interrupt its clean-up. This is an idle
// process in the group, whose pending signals can be read. It runs another program, so a signal
// that is sent to summaryd by name misses it.
class GroupSignalProbe {
 public:
  GroupSignalProbe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
    const Fd input(ends[0]);
    lifeline_ = Fd(ends[1]);
    pid_ = fork();
    if (pid_ != 0) return;
    dup2(input.get(), STDIN_FILENO);
    for (const int fd : {STDOUT_FILENO, STDERR_FILENO})
      dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), fd);
    execlp("cat", "cat", nullptr);
    _exit(1);
  }
  GroupSignalProbe(const GroupSignalProbe&) = delete;
  GroupSignalProbe& operator=(const GroupSignalProbe&) = delete;
  ~GroupSignalProbe() {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
  }

  bool Got(int signal) const {
    std::ifstream status(absl::StrCat("/proc/", pid_, "/status"));
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("ShdPnd:\t"))
        return (ParseUnsigned(line.substr(8), 16).value_or(0) >> (signal - 1) & 1U) != 0;
    }
    return false;
  }

 private:
  pid_t pid_ = -1;
  Fd lifeline_;
};

[[noreturn]] void Become(std::vector<std::string>& words, const sigset_t& mask, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  // The Python script that starts us leaves these ignored.
  for (const int number : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(number, SIG_DFL));
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  execvp(argv[0], argv.data());
  const int error = errno;
  Tell(MessageOf(SystemError("start", Printable(words[0], 600), error)));
  _exit(error == ENOENT ? 127 : 126);
}

}  // namespace

absl::StatusOr<CommandEnd> RunInForeground(std::vector<std::string> argv,
                                           std::function<bool(pid_t)> look) {
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  for (const int number : kPassedOn) sigaddset(&awaited, number);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  std::optional<GroupSignalProbe> probe(std::in_place);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return SystemError("start", Printable(argv[0], 600));
  if (child == 0) Become(argv, before, parent);

  CommandEnd end = {.pid = child};
  const auto note = [&](int number) {
    if (!spool::IsNoticeSignal(number)) return;
    end.notice_signal = number;
    end.notice_unix_seconds = UnixSeconds();
  };
  while (waitpid(child, &end.status, WNOHANG) == 0) {
    siginfo_t info{};
    const timespec second = {.tv_sec = 1, .tv_nsec = 0};
    const int number = sigtimedwait(&awaited, &info, look ? &second : nullptr);
    if (number < 0 && look && !look(child)) look = nullptr;
    if (number < 0 || number == SIGCHLD) continue;
    note(number);
    // Some senders go through the processes one by one, or signal us and then the group.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (probe->Got(number)) {
      probe.emplace();
      sigset_t same;
      sigemptyset(&same);
      sigaddset(&same, number);
      const timespec no_wait{};
      sigtimedwait(&same, nullptr, &no_wait);
    } else if (info.si_code != SI_KERNEL || number == SIGHUP) {
      kill(child, number);
    }
  }
  // A signal that was sent to every process may have ended the command before we read it.
  sigset_t pending;
  sigpending(&pending);
  if (sigismember(&pending, SIGTERM) == 1) note(SIGTERM);
  return end;
}

void ExitLike(int wait_status) {
  if (WIFEXITED(wait_status)) _exit(WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  // A core dump of ours would replace the command's.
  const rlimit no_core = {.rlim_cur = 0, .rlim_max = 0};
  setrlimit(RLIMIT_CORE, &no_core);
  DieOfSignal(number);
  _exit(128 + number);
}

}  // namespace summaryd::cli
