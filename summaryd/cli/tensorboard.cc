#include "summaryd/cli/tensorboard.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "runtime/base/spawn.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd::cli {
namespace {

// From a line such as "TensorBoard 2.20.0 at http://localhost:6006/ (Press CTRL+C to quit)".
std::string UrlIn(const std::string& line) {
  const size_t at = line.find(" at http");
  if (!line.starts_with("TensorBoard ") || at == std::string::npos) return "";
  const std::string rest = line.substr(at + 4);
  return rest.substr(0, rest.find(' '));
}

}  // namespace

absl::StatusOr<std::string> FindTensorBoard(const std::string& program) {
  std::vector<std::string> folders = absl::StrSplit(GetEnv("PATH").value_or(""), ':');
  folders.insert(folders.begin(), std::filesystem::path(program).parent_path());
  for (const std::string& folder : folders) {
    std::string path = folder + "/tensorboard";
    if (!folder.empty() && access(path.c_str(), X_OK) == 0) return path;
  }
  return absl::NotFoundError(
      "--tensorboard found no `tensorboard` on PATH; try `pip install tensorboard`");
}

absl::StatusOr<std::unique_ptr<TensorBoard>> TensorBoard::Start(const std::string& program,
                                                                const std::string& logdir,
                                                                OnUrl on_url) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("start", program);
  Fd output(ends[0]);
  const Fd input(ends[1]);
  std::array<std::string, 3> words = {program, "--logdir", logdir};
  const std::array<char*, 4> argv = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  const std::vector<int> others = OtherDescriptors();

  // posix_spawn cannot ask for a signal at the parent's death.
  const pid_t pid = fork();
  if (pid < 0) return SystemError("start", program);
  if (pid == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    dup2(input.get(), STDOUT_FILENO);
    dup2(input.get(), STDERR_FILENO);
    for (const int fd : others) close(fd);
    execv(argv[0], argv.data());
    _exit(127);
  }
  setpgid(pid, pid);
  return std::unique_ptr<TensorBoard>(new TensorBoard(pid, std::move(output), std::move(on_url)));
}

TensorBoard::TensorBoard(pid_t pid, Fd output, OnUrl on_url)
    : pid_(pid),
      on_url_(std::move(on_url)),
      watcher_([this, output = std::move(output)] { Watch(output); }) {}

TensorBoard::~TensorBoard() {
  stopping_ = true;
  kill(-pid_, SIGKILL);  // The group holds its data server too. Neither has anything to save.
  watcher_.join();
  waitpid(pid_, nullptr, 0);
}

void TensorBoard::Watch(const Fd& output) const {
  std::string pending;
  std::string last_line;
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(output.get(), buffer.data(), buffer.size())) > 0;) {
    pending.append(buffer.data(), static_cast<size_t>(count));
    for (size_t end = 0; (end = pending.find('\n')) != std::string::npos;
         pending.erase(0, end + 1)) {
      if (end > 0) last_line = pending.substr(0, end);
      if (const std::string url = end > 0 ? UrlIn(last_line) : ""; !url.empty()) {
        on_url_(url);
      }
    }
  }
  if (!stopping_)
    spdlog::error("TensorBoard stopped; its last words: {}", Printable(last_line, 500));
}

}  // namespace summaryd::cli
