#include "summaryd/follow/ssh_source.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "runtime/base/checksum.h"
#include "runtime/base/clock.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/spawn.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

// A link that gives no byte for this long is taken for dead. It leaves time to type a password.
constexpr Duration kPatience = std::chrono::seconds(60);
constexpr size_t kMaxAnswerBytes = 256 * kMiB;

// GNU's find takes one process for all files. BusyBox and the BSDs take one for each.
constexpr const char* kFunctions = R"sh(
describe='stat -L -c "%i %s %Y" "$f" 2>/dev/null || stat -L -f "%i %z %m" "$f"'
if find . -prune -printf '' 2>/dev/null; then
  list() { find -L . -type f -name '*tfevents*' -printf '%i %s %T@ %p\0'; }
else
  list() {
    find -L . -type f -name '*tfevents*' -exec sh -c \
      'for f; do printf "%s %s\0" "$(eval "$0")" "$f"; done' "$describe" {} +
  }
fi
)sh";

// A shell on another host.
class Shell {
 public:
  struct Answer {
    std::string output;
    bool ok;
  };

  static absl::StatusOr<std::unique_ptr<Shell>> Start(const std::string& host,
                                                      const SourceOptions& options) {
    std::array<int, 2> talk{};
    std::array<int, 2> errors{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, talk.data()) != 0)
      return SystemError("start", "ssh");
    auto shell = std::make_unique<Shell>();
    shell->talk_ = Fd(talk[0]);
    const Fd their_talk(talk[1]);
    if (pipe2(errors.data(), O_CLOEXEC) != 0) return SystemError("start", "ssh");
    shell->errors_ = Fd(errors[0]);
    const Fd their_errors(errors[1]);
    // The options undo what a config may set up for logins, as scp does.
    SUMMARYD_ASSIGN_OR_RETURN(
        shell->pid_,
        Spawn({.argv = {"/bin/sh", "-c", "exec " + options.ssh + R"( "$@")", "ssh", "-T", "-x",
                        "-oClearAllForwardings=yes", "-oRemoteCommand=none", "--", host, "sh"},
               .input = their_talk.get(),
               .output = their_talk.get(),
               .errors = their_errors.get(),
               .keep_terminal = true}));
    shell->cancelled_ = options.cancelled;
    return shell;
  }

  ~Shell() {
    if (pid_ <= 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  // After an error the shell is of no more use.
  absl::StatusOr<Answer> Ask(const std::string& commands) {
    // A random mark ends the output, whatever its length. No file can hold the mark.
    const std::string mark = Hex(RandomId()) + Hex(RandomId());
    const std::string script = absl::StrCat("if {\n", commands, "\n} </dev/null; then printf ",
                                            mark, "y; else printf ", mark, "n; fi\n");
    // A failure shows when the answer is read.
    send(talk_.get(), script.data(), script.size(), MSG_NOSIGNAL);
    std::string output;
    for (Instant deadline = Now() + kPatience; output.size() < kMaxAnswerBytes;) {
      if (cancelled_()) return absl::CancelledError("stopped");
      std::array<pollfd, 2> ends = {{{.fd = talk_.get(), .events = POLLIN, .revents = 0},
                                     {.fd = errors_.get(), .events = POLLIN, .revents = 0}}};
      poll(ends.data(), ends.size(), 100);
      if (ends[1].revents != 0) {
        if (!ReadSome(errors_, complaints_)) errors_ = Fd();
        complaints_.erase(0, complaints_.size() - std::min(complaints_.size(), 4 * kKiB));
      } else if (ends[0].revents != 0) {
        if (!ReadSome(talk_, output)) return absl::UnavailableError(Complaint("ssh ended"));
        deadline = Now() + kPatience;
      }
      if (Now() > deadline) return absl::UnavailableError("no answer for a minute");
      if (output.size() > mark.size() &&
          output.compare(output.size() - mark.size() - 1, mark.size(), mark) == 0) {
        const bool ok = output.back() == 'y';
        output.resize(output.size() - mark.size() - 1);
        return Answer{.output = std::move(output), .ok = ok};
      }
    }
    return absl::UnavailableError("the host's answer has no end");
  }

  // The last lines of its stderr since this was last asked.
  std::string Complaint(const std::string& otherwise) {
    const std::vector<std::string> lines = absl::StrSplit(
        std::exchange(complaints_, ""), absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
    if (lines.empty()) return otherwise;
    return Printable(lines.size() == 1 ? lines[0] : lines[lines.size() - 2] + "; " + lines.back(),
                     500);
  }

 private:
  static bool ReadSome(const Fd& from, std::string& to) {
    std::array<char, 64 * kKiB> buffer;
    const ssize_t count = read(from.get(), buffer.data(), buffer.size());
    if (count > 0) to.append(buffer.data(), count);
    return count > 0;
  }

  pid_t pid_ = 0;
  Fd talk_;
  Fd errors_;
  std::string complaints_;
  std::function<bool()> cancelled_;
};

// Takes "inode size time ./path".
std::optional<SourceFile> ParseEntry(absl::string_view entry) {
  const std::vector<std::string> words = absl::StrSplit(entry, absl::MaxSplits(' ', 3));
  SourceFile file;
  if (words.size() != 4 || !absl::SimpleAtoi(words[0], &file.inode) ||
      !absl::SimpleAtoi(words[1], &file.size) ||
      !absl::SimpleAtod(words[2], &file.modified_unix_seconds) || !words[3].starts_with("./")) {
    return std::nullopt;
  }
  file.path = words[3].substr(2);
  return IsSourceFile(file.path) ? std::optional(file) : std::nullopt;
}

class SshSource final : public Source {
 public:
  SshSource(std::string host, std::string folder, SourceOptions options)
      : host_(std::move(host)), folder_(std::move(folder)), options_(std::move(options)) {}

  absl::StatusOr<Listing> List() override {
    // Entered anew each time, since the folder may have been replaced.
    SUMMARYD_ASSIGN_OR_RETURN(
        const Shell::Answer answer,
        Ask(Enter() +
            R"sh( && printf '%s\0' "$(date +%s)" "$(pwd -P)" "$(f=.; eval "$describe")" && list)sh"));
    const std::vector<absl::string_view> entries = absl::StrSplit(answer.output, '\0');
    Listing listing;
    if (entries.size() < 3 || !absl::SimpleAtod(entries[0], &listing.now_unix_seconds)) {
      return absl::NotFoundError(
          absl::StrFormat("cannot enter the folder %s on %s", Quoted(folder_), Printable(host_)));
    }
    resolved_ = std::string(entries[1]);
    identity_ = std::string(entries[2]);
    for (size_t i = 3; i < entries.size(); ++i) {
      if (std::optional<SourceFile> file = ParseEntry(entries[i]))
        listing.files.push_back(*std::move(file));
    }
    const std::string complaint = shell_->Complaint("");
    // A symlink loop is no problem, since its target is listed already.
    if (!answer.ok && !complaint.empty() && complaint.find("loop detected") == std::string::npos)
      listing.problems.push_back(complaint);
    absl::Status link;
    DropAliases(listing.files, [&](const std::string& path) {
      const std::string full = resolved_ + "/" + path;
      const absl::StatusOr<Shell::Answer> is_real =
          link.ok()
              ? Ask(absl::StrFormat(R"sh(test ! -L %1$s && cd %2$s && test "$(pwd -P)" = %2$s)sh",
                                    ShellWord(full), ShellWord(FolderOf(full))))
              : link;
      link = is_real.status();
      return is_real.ok() && is_real->ok;
    });
    SUMMARYD_RETURN_IF_ERROR(link);
    return listing;
  }

  absl::StatusOr<std::string> Read(const std::string& path, uint64_t offset, size_t size) override {
    if (size == 0) return "";
    const std::string file = ShellWord(resolved_ + "/" + path);
    // dd only seeks. BusyBox's `tail -c +N` would read all that comes before the offset.
    const std::string command = absl::StrCat("test -r ", file, " && (dd bs=1 count=0 skip=", offset,
                                             " 2>/dev/null && head -c ", size, ") <", file);
    SUMMARYD_ASSIGN_OR_RETURN(Shell::Answer answer, Ask(command));
    if (answer.ok && answer.output.size() <= size) return std::move(answer.output);
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot read %s: %s", Quoted(path), shell_->Complaint("it is gone, or not readable")));
  }

  // The host may be this one, or share its disks with it.
  bool Is(const std::string& local_path) const override {
    struct stat info{};
    return stat(local_path.c_str(), &info) == 0 &&
           identity_ == absl::StrCat(info.st_ino, " ", info.st_size, " ", info.st_mtime);
  }
  std::string name() const override { return host() + ":" + resolved_; }
  std::string host() const override { return host_.substr(host_.rfind('@') + 1); }

 private:
  std::string Enter() const {
    if (folder_.starts_with('/')) return "cd " + ShellWord(folder_);
    const bool tilde = folder_ == "~" || folder_.starts_with("~/");
    return R"(cd "$HOME"/)" + ShellWord(folder_.substr(tilde ? 1 : 0));
  }

  absl::StatusOr<Shell::Answer> Ask(const std::string& commands) {
    absl::StatusOr<Shell::Answer> answer = Shell::Answer{.output = "", .ok = true};
    if (!shell_) {
      SUMMARYD_ASSIGN_OR_RETURN(shell_, Shell::Start(host_, options_));
      answer = shell_->Ask(kFunctions);  // The answer includes whatever the login prints.
    }
    if (answer.ok()) answer = shell_->Ask(commands);
    if (answer.ok()) return answer;
    shell_.reset();
    return absl::Status(
        answer.status().code(),
        absl::StrFormat("cannot reach %s: %s", Printable(host_), answer.status().message()));
  }

  std::string host_;
  std::string folder_;
  SourceOptions options_;
  std::unique_ptr<Shell> shell_;
  std::string resolved_;
  std::string identity_;
};

}  // namespace

std::unique_ptr<Source> NewSshSource(std::string host, std::string folder, SourceOptions options) {
  return std::make_unique<SshSource>(std::move(host), std::move(folder), std::move(options));
}

}  // namespace summaryd
