#include "summaryd/cli/tensorboard.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/limits.h"
#include "runtime/base/spawn.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/base/executor.h"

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
  return absl::NotFoundError("found no `tensorboard` on PATH; try `pip install tensorboard`");
}

absl::StatusOr<std::unique_ptr<TensorBoard>> TensorBoard::Start(Options options) {
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<ViewerPort> port, ViewerPort::Open(options.reads));
  const std::string& program = options.program;
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("start", program);
  Fd output(ends[0]);
  const Fd input(ends[1]);
  std::vector<std::string> words = {program,
                                    absl::StrCat("--grpc_data_provider=127.0.0.1:", port->port())};
  if (!options.logdir.empty()) words.push_back("--logdir=" + options.logdir);
  words.insert(words.end(), options.flags.begin(), options.flags.end());
  Environment environment = OwnEnvironment();
  environment["no_grpc_proxy"] = "127.0.0.1";
  std::vector<std::string> variables = VariablesOf(environment);
  const std::vector<char*> argv = NullTerminated(words);
  const std::vector<char*> envp = NullTerminated(variables);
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
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  setpgid(pid, pid);
  return std::unique_ptr<TensorBoard>(
      new TensorBoard(std::move(options), std::move(port), pid, std::move(output)));
}

TensorBoard::TensorBoard(Options options, std::unique_ptr<ViewerPort> port, pid_t pid, Fd output)
    : options_(std::move(options)),
      port_(std::move(port)),
      pid_(pid),
      watcher_([this, output = std::move(output)] { Watch(output); }),
      reader_([this] { ReadAhead(); }) {}

TensorBoard::~TensorBoard() {
  stopping_ = true;
  kill(-pid_, SIGKILL);  // It has nothing to save.
  if (watcher_.joinable()) watcher_.join();
  reader_.join();
  waitpid(pid_, nullptr, 0);
}

// Reads the event files while TensorBoard starts, and shows the progress if that takes long.
void TensorBoard::ReadAhead() const {
  GiveWayToOtherThreads();
  for (int turn = 0; !stopping_; ++turn) {
    const absl::StatusOr<ReadProgress> progress = ReadOn(options_.reads);
    if (!progress.ok()) return;
    const bool is_done = progress->bytes_left == 0;
    if (is_done ? turn > 0 : turn % 2 == 0) {
      Tell(absl::StrFormat("read %d of %d MiB of event files",
                           (progress->bytes - progress->bytes_left) / kMiB,
                           progress->bytes / kMiB));
    }
    if (is_done) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // A waiting page gets its turn.
  }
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
        options_.on_url(url);
        std::cout << "summaryd: TensorBoard is at " << url << '\n' << std::flush;
      }
    }
  }
  if (!stopping_)
    spdlog::error("TensorBoard stopped; its last words: {}", Printable(last_line, 500));
}

}  // namespace summaryd::cli
