#include "runtime/base/posix.h"

#include <dirent.h>
#include <pwd.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "runtime/base/status.h"
#include "runtime/base/terminal.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

struct flock ByteLock(int type, int byte) {
  struct flock lock{};
  lock.l_type = static_cast<int16_t>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = byte;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Fd::~Fd() {
  if (valid()) close(fd_);
}

bool Fd::Unlinked() const {
  struct stat info{};
  return fstat(fd_, &info) != 0 || info.st_nlink == 0;
}

std::string Fd::Path() const {
  if (!valid()) return "";
  std::error_code ignored;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd_), ignored);
  // Asked last, because the link of a deleted file has " (deleted)" added.
  return Unlinked() ? "" : path;
}

absl::StatusOr<Fd> OpenRegularFile(const std::string& path, int flags, mode_t mode, int directory) {
  // O_NONBLOCK: opening a planted FIFO must not hang.
  Fd fd(openat(directory, path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, mode));
  if (!fd.valid()) return SystemError("open", path);
  // A process that closed its stderr would otherwise print into this file.
  if (fd.get() <= STDERR_FILENO) fd = Fd(fcntl(fd.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  struct stat info{};
  if (fstat(fd.get(), &info) != 0) return SystemError("inspect", path);
  if (!S_ISREG(info.st_mode)) return absl::FailedPreconditionError(path + " is not a regular file");
  return fd;
}

absl::StatusOr<std::string> ReadSmallFile(const std::string& path, size_t max_bytes) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) return SystemError("read", path);
  if (!S_ISREG(info.st_mode) || std::cmp_greater(info.st_size, max_bytes))
    return Invalid("%s is not a regular file of at most %d bytes", path, max_bytes);
  std::string contents(info.st_size, '\0');
  const ssize_t size = read(file.get(), contents.data(), contents.size());
  if (size < 0) return SystemError("read", path);
  contents.resize(size);
  return contents;
}

absl::Status WritePrivateFile(const std::string& path, std::string_view contents) {
  std::string temporary = path + ".XXXXXX";
  const Fd file(mkostemp(temporary.data(), O_CLOEXEC));
  if (!file.valid()) return SystemError("write", path);
  errno = ENOSPC;  // A short write sets no errno, and means that the disk is full.
  if (std::cmp_equal(write(file.get(), contents.data(), contents.size()), contents.size()) &&
      fsync(file.get()) == 0 && rename(temporary.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  unlink(temporary.c_str());
  return SystemError("write", path, error);
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path, int directory) {
  const int fd = openat(directory, path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR* listing = fd < 0 ? nullptr : fdopendir(fd);
  if (listing == nullptr) {
    const Fd unused(fd);
    return SystemError("list", path);
  }
  std::vector<std::string> names;
  while (const dirent* entry = readdir(listing)) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  closedir(listing);
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<bool> TryLockByte(const Fd& fd, int byte, LockKind kind) {
  struct flock lock = ByteLock(kind == LockKind::kShared ? F_RDLCK : F_WRLCK, byte);
  if (fcntl(fd.get(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno == EAGAIN || errno == EACCES) return false;
  return SystemError("lock", "a file");
}

bool ByteIsLocked(const Fd& fd, int byte) {
  struct flock lock = ByteLock(F_WRLCK, byte);
  return fcntl(fd.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

std::optional<std::string> GetEnv(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Environment OwnEnvironment() {
  Environment variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

std::string UserName(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(user, &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? RepairUtf8(found->pw_name, 256) : "uid" + std::to_string(user);
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? RepairUtf8(name.data()) : "unknown";
}

void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void Tell(std::string_view message) {
  if (const auto take = take_told_line.load()) return take(message);
  const std::string line = ForStderr("summaryd: ", message);
  // If stderr fails, there is nowhere to report that.
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace summaryd
