#include "summaryd/store/disk.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>

#include "runtime/base/checksum.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

constexpr int kDirectoryFlags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;

constexpr size_t kWriteBehindBytes = size_t{2} << 20U;

class PosixFile final : public File {
 public:
  PosixFile(Fd fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  absl::Status Append(std::string_view bytes) override {
    // Have the disk work while more is encoded, so that a busy run's Sync() has little to wait for.
    unstarted_bytes_ += bytes.size();
    if (unstarted_bytes_ > kWriteBehindBytes) {
      sync_file_range(fd_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      unstarted_bytes_ = 0;
    }
    while (!bytes.empty()) {
      const ssize_t written = write(fd_.get(), bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return SystemError("write", path_);
      if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
    }
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    // EINVAL: this file system has no way to sync, so there is nothing to wait for.
    if (fdatasync(fd_.get()) != 0 && errno != EINVAL) return SystemError("sync", path_);
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Read(uint64_t offset, size_t size) override {
    std::string bytes(size, '\0');
    size_t done = 0;
    while (done < size) {
      const ssize_t count =
          pread(fd_.get(), &bytes[done], size - done, static_cast<off_t>(offset + done));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) return SystemError("read", path_);
      if (count > 0) done += static_cast<size_t>(count);
    }
    bytes.resize(done);
    return bytes;
  }

  absl::StatusOr<uint64_t> Size() override {
    struct stat info{};
    if (fstat(fd_.get(), &info) != 0) return SystemError("inspect", path_);
    return info.st_size;
  }

  // NFS renames a file that is deleted while it is open, so another name counts as deleted. A file
  // whose folder was renamed keeps its name.
  bool Deleted() override {
    const std::string path = fd_.Path();
    return path.empty() ? fd_.Unlinked() : fs::path(path).filename() != fs::path(path_).filename();
  }

 private:
  Fd fd_;
  std::string path_;
  size_t unstarted_bytes_ = 0;
};

class PosixDirectory final : public Directory {
 public:
  PosixDirectory(Fd fd, std::string path, int unsynced_parents)
      : fd_(std::move(fd)), path_(std::move(path)), unsynced_parents_(unsynced_parents) {}

  absl::StatusOr<std::vector<std::string>> List() override {
    auto names = ListDirectory(".", fd_.get());
    return names.ok() ? std::move(names) : Locate(names.status());
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& name, Mode mode) override {
    int flags = mode == Mode::kRead ? O_RDONLY : O_WRONLY | O_APPEND;
    if (mode == Mode::kCreate) flags |= O_CREAT | O_EXCL;
    absl::StatusOr<Fd> fd = OpenRegularFile(name, flags, 0666, fd_.get());
    if (!fd.ok()) return Locate(fd.status());
    return std::make_unique<PosixFile>(*std::move(fd), path_ + "/" + name);
  }

  absl::Status Replace(const std::string& name, std::string_view contents) override {
    const std::string temporary = name + "." + Hex(RandomId());
    SUMMARYD_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, Open(temporary, Mode::kCreate));
    absl::Status status = file->Append(contents);
    if (status.ok() && renameat(fd_.get(), temporary.c_str(), fd_.get(), name.c_str()) != 0) {
      status = SystemError("replace", path_ + "/" + name);
    }
    if (!status.ok()) unlinkat(fd_.get(), temporary.c_str(), 0);
    return status;
  }

  absl::Status Sync() override {
    if (fsync(fd_.get()) != 0 && errno != EINVAL) return SystemError("sync", path_);
    // We did not create a parent that we cannot open, so it has no entry of ours to sync.
    for (std::string parent = ".."; unsynced_parents_ > 0; --unsynced_parents_, parent += "/..") {
      const Fd fd(openat(fd_.get(), parent.c_str(), kDirectoryFlags));
      if (fd.valid() && fsync(fd.get()) != 0 && errno == EIO)
        return SystemError("sync", path_ + "/" + parent);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> TryLock() override {
    absl::StatusOr<Fd> lock = OpenRegularFile(kFolderLockName, O_RDWR | O_CREAT, 0666, fd_.get());
    // In a shared folder the lock file may be a colleague's, which we can only read. A shared lock
    // then keeps out the file's owner, and the look at other holders keeps out a third user.
    const bool is_theirs =
        absl::IsPermissionDenied(lock.status()) && faccessat(fd_.get(), ".", W_OK, AT_EACCESS) == 0;
    if (is_theirs) lock = OpenRegularFile(kFolderLockName, O_RDONLY, 0, fd_.get());
    if (is_theirs && !lock.ok()) return false;
    if (!lock.ok()) return Locate(lock.status());
    lock_ = *std::move(lock);
    if (struct stat info{}; fstat(lock_.get(), &info) == 0)
      fchmod(lock_.get(), info.st_mode | 0444U);
    absl::StatusOr<bool> locked =
        TryLockByte(lock_, 0, is_theirs ? LockKind::kShared : LockKind::kExclusive);
    if (locked.ok()) return *locked && !ByteIsLocked(lock_, 0);
    // Some cluster file systems are mounted without locks. Each daemon still has its own file.
    static std::once_flag once;
    std::call_once(once, [&] {
      spdlog::warn("{}: writing without a lock", MessageOf(Locate(locked.status())));
    });
    return true;
  }

 private:
  absl::Status Locate(const absl::Status& status) const {
    return {status.code(), absl::StrFormat("in %s: %s", path_, status.message())};
  }

  Fd fd_;
  std::string path_;
  int unsynced_parents_;
  Fd lock_;
};

class PosixDisk final : public Disk {
 public:
  absl::StatusOr<std::unique_ptr<Directory>> Open(const Location& location,
                                                  IfMissing if_missing) override {
    const bool create = if_missing == IfMissing::kCreate;
    int parents = 1;
    if (create) {
      std::error_code error;
      for (fs::path up = location.root;
           up.has_relative_path() && !fs::exists(up.parent_path(), error); up = up.parent_path()) {
        ++parents;
      }
      fs::create_directories(location.root, error);
      if (error) return SystemError("create", location.root, error.value());
    }
    std::string path = location.root;
    Fd fd(open(path.c_str(), kDirectoryFlags));
    if (!fd.valid()) return SystemError("open", path);
    // Each step is relative to the last, so no symlink can be slipped in between check and use.
    for (const fs::path& part : fs::path(location.relative)) {
      path += "/" + part.string();
      const bool made = create && mkdirat(fd.get(), part.c_str(), 0777) == 0;
      if (create && !made && errno != EEXIST) return SystemError("create", path);
      Fd next(openat(fd.get(), part.c_str(), kDirectoryFlags | O_NOFOLLOW));
      if (!next.valid()) return Refusal(fd, part, path);
      if (made) ShareLikeParent(fd, next);
      fd = std::move(next);
      ++parents;
    }
    return std::make_unique<PosixDirectory>(std::move(fd), std::move(path), parents);
  }

 private:
  // Whoever may write to a run's folder must be able to resume its ranks and sub-runs too, whatever
  // the umask. They could replace the new folder anyway, unless the parent is sticky as /tmp is.
  static void ShareLikeParent(const Fd& parent, const Fd& child) {
    struct stat outer{};
    struct stat inner{};
    if (fstat(parent.get(), &outer) != 0 || fstat(child.get(), &inner) != 0 ||
        (outer.st_mode & S_ISVTX) != 0)
      return;
    mode_t shared = (outer.st_mode & S_IWOTH) != 0 ? S_IRWXO | S_IRWXG : 0;
    if ((outer.st_mode & S_IWGRP) != 0 && fchown(child.get(), -1, outer.st_gid) == 0)
      shared |= S_IRWXG;
    if (shared != 0) fchmod(child.get(), inner.st_mode | (outer.st_mode & shared));
  }

  static absl::Status Refusal(const Fd& parent, const fs::path& part, const std::string& path) {
    const int error = errno;
    struct stat info{};
    if (fstatat(parent.get(), part.c_str(), &info, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISLNK(info.st_mode)) {
      return Invalid("%s is a symlink, which could lead outside the logdir", path);
    }
    return SystemError("open", path, error);
  }
};

}  // namespace

absl::StatusOr<std::string> Directory::ReadFile(const std::string& name, size_t max_bytes) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, Open(name, Mode::kRead));
  SUMMARYD_ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  if (size > max_bytes) return absl::OutOfRangeError(name + " is implausibly large");
  return file->Read(0, size);
}

bool ForEachFolder(const Location& top, absl::FunctionRef<bool(const Location&)> visit) {
  if (!visit(top)) return false;
  std::error_code error;  // A folder that cannot be listed is for `visit` to report.
  for (fs::directory_iterator entry(top.path(), error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code gone;
    if (entry->is_symlink(gone) || !entry->is_directory(gone)) continue;
    if (!ForEachFolder(top.Below(entry->path().filename()), visit)) return false;
  }
  return true;
}

Disk& RealDisk() {
  static auto* const kDisk = new PosixDisk();
  return *kDisk;
}

}  // namespace summaryd
