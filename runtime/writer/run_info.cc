#include "runtime/writer/run_info.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/command_line.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/secrets.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxCommandBytes = 16 * kKiB;

std::string TrimmedFile(const fs::path& path, size_t max_bytes = 4 * kKiB) {
  return std::string(absl::StripAsciiWhitespace(ReadSmallFile(path, max_bytes).value_or("")));
}

std::string CommitOf(fs::path git) {
  // A worktree's or a submodule's .git is a file that names the real folder.
  if (const std::string link = TrimmedFile(git); link.starts_with("gitdir: "))
    git = git.parent_path() / link.substr(8);
  std::string head = TrimmedFile(git / "HEAD");
  if (!head.starts_with("ref: ")) return head;
  const std::string branch = head.substr(5);
  git /= TrimmedFile(git / "commondir");
  if (std::string commit = TrimmedFile(git / branch); !commit.empty()) return commit;
  const std::string packed = "\n" + TrimmedFile(git / "packed-refs", 8 * kMiB) + "\n";
  const size_t end = packed.find(" " + branch + "\n");
  if (end == std::string::npos) return "";
  const size_t start = packed.rfind('\n', end) + 1;
  return packed.substr(start, end - start);
}

// The repository of the script, or else that of the working directory.
std::string GitCommitOfCommand(const std::vector<std::string>& words) {
  std::error_code ignored;
  const auto script = std::ranges::find_if(words, [&](const std::string& word) {
    return word.ends_with(".py") && fs::is_regular_file(word, ignored);
  });
  const std::string commit =
      script == words.end() ? "" : GitCommitAt(fs::canonical(*script, ignored).parent_path());
  return commit.empty() ? GitCommitAt(fs::current_path(ignored)) : commit;
}

// An indented block, in which nothing is markup.
std::string Entry(const char* name, const std::string& value) {
  if (value.empty()) return "";
  return absl::StrCat("**", name, "**\n\n    ", Printable(value, kMaxCommandBytes), "\n\n");
}

}  // namespace

std::string GitCommitAt(const std::string& folder) {
  std::error_code ignored;
  for (fs::path at = folder; !at.empty(); at = at.has_relative_path() ? at.parent_path() : "") {
    if (!fs::exists(at / ".git", ignored)) continue;
    const std::string commit = CommitOf(at / ".git");
    const bool is_hash = (commit.size() == 40 || commit.size() == 64) &&
                         std::ranges::all_of(commit, absl::ascii_isxdigit);
    return is_hash ? commit : "";
  }
  return "";
}

std::string RunInfo() {
  const std::vector<std::string> words = ReadWords("/proc/self/cmdline");
  std::string command = MaskCommand(words);
  std::ranges::replace(command, '\n', ' ');
  return Entry("Command", command) + Entry("Git commit", GitCommitOfCommand(words)) +
         Entry("Host", HostName());
}

}  // namespace summaryd
