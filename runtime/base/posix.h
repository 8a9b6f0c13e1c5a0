// Thin wrappers over system calls.
#pragma once

#include <fcntl.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace summaryd {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

  // Whether the file has lost its last name.
  bool Unlinked() const;
  // The file's absolute path as it is now, after any rename. Empty if it has none.
  std::string Path() const;

 private:
  int fd_ = -1;
};

// Opens a regular file that is not a symlink, closed on exec. `directory` anchors a relative path.
absl::StatusOr<Fd> OpenRegularFile(const std::string& path, int flags, mode_t mode = 0600,
                                   int directory = AT_FDCWD);

// The whole of a regular file, which may be behind a symlink.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path, size_t max_bytes);

// Replaces `path` atomically with a synced file that only its owner can read.
absl::Status WritePrivateFile(const std::string& path, std::string_view contents);

// The names in a directory, sorted.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path,
                                                       int directory = AT_FDCWD);

// Locks on one byte of a file. They belong to the open file, so they conflict within a process
// too, and a forked child holds them until it closes its copy of the descriptor.
enum class LockKind : uint8_t { kShared, kExclusive };
// Never waits: false if another holder is in the way.
absl::StatusOr<bool> TryLockByte(const Fd& fd, int byte, LockKind kind);
// Whether anyone but `fd` itself holds a lock on the byte.
bool ByteIsLocked(const Fd& fd, int byte);

// The variable's value; an empty one counts as unset.
std::optional<std::string> GetEnv(const char* name);

using Environment = std::map<std::string, std::string>;
Environment OwnEnvironment();

std::string HostName();

// The name of the user with that id, or "uid<number>" if it has none.
std::string UserName(uid_t user);

// Lifts the soft limit on open files to the hard one.
void RaiseFileLimit();

// Writes "summaryd: <message>" to stderr in one system call, laid out by ForStderr().
void Tell(std::string_view message);

// If this is set, it gets Tell()'s messages in place of stderr. A notebook shows them in its cell.
inline std::atomic<void (*)(std::string_view message)> take_told_line = nullptr;

}  // namespace summaryd
