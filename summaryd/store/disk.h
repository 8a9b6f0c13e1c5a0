// The store's interface to the file system. Tests replace it to fill the disk or cut the power.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace summaryd {

// A folder: `relative`, which may be empty, below `root`. The daemon's user chose the root, so it
// may hold symlinks. Clients choose `relative`, so it may hold none.
struct Location {
  std::string root;
  std::string relative;

  Location Below(const std::string& name) const {
    return {.root = root, .relative = relative.empty() ? name : relative + "/" + name};
  }
  std::string path() const { return relative.empty() ? root : root + "/" + relative; }
};

// Not thread-safe.
class File {
 public:
  virtual ~File() = default;

  // After an error, some of `bytes` may have been written.
  virtual absl::Status Append(std::string_view bytes) = 0;
  // Blocks until the file's bytes are on stable storage. Its name needs Directory::Sync().
  virtual absl::Status Sync() = 0;
  // Fewer than `size` bytes means that the file ends there.
  virtual absl::StatusOr<std::string> Read(uint64_t offset, size_t size) = 0;
  virtual absl::StatusOr<uint64_t> Size() = 0;
  virtual bool Deleted() = 0;
};

// A folder that a daemon has written to has this file.
inline constexpr const char* kFolderLockName = ".summaryd-lock";

// Not thread-safe. No method follows a symlink.
class Directory {
 public:
  enum class Mode : uint8_t { kRead, kAppend, kCreate };

  virtual ~Directory() = default;

  // Sorted.
  virtual absl::StatusOr<std::vector<std::string>> List() = 0;
  // kCreate appends to a file that must not exist yet.
  virtual absl::StatusOr<std::unique_ptr<File>> Open(const std::string& name, Mode mode) = 0;
  // Readers see the old contents or the new. A power cut may leave any part of either.
  virtual absl::Status Replace(const std::string& name, std::string_view contents) = 0;
  // Blocks until the names in the directory, and its own, are on stable storage.
  virtual absl::Status Sync() = 0;
  // Takes the directory's lock until this object is gone. Never waits: false if it is held.
  virtual absl::StatusOr<bool> TryLock() = 0;

  // The whole of a file. Fails for one of more than `max_bytes`.
  absl::StatusOr<std::string> ReadFile(const std::string& name, size_t max_bytes);
};

// Thread-safe.
class Disk {
 public:
  enum class IfMissing : uint8_t { kFail, kCreate };

  virtual ~Disk() = default;
  virtual absl::StatusOr<std::unique_ptr<Directory>> Open(const Location& location,
                                                          IfMissing if_missing) = 0;
};

Disk& RealDisk();

// Visits `top` and the folders below it on the real disk, until `visit` returns false, which is
// then the result. Follows no symlink, since the daemon writes through none.
bool ForEachFolder(const Location& top, absl::FunctionRef<bool(const Location&)> visit);

}  // namespace summaryd
