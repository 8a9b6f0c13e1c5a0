#include "runtime/spool/shared_memory.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "absl/time/time.h"
#include "runtime/base/status.h"

namespace summaryd::spool {

absl::StatusOr<Mapping> Mapping::Map(const Fd& file, size_t bytes, int protection,
                                     const std::string& path) {
  Mapping mapping;
  if (bytes == 0) return mapping;
  void* data = mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) return SystemError("map", path);
  mapping.data_ = static_cast<char*>(data);
  mapping.size_ = bytes;
  return mapping;
}

absl::StatusOr<Mapping> Mapping::Reserve(const Fd& file, size_t bytes, const std::string& path) {
  // Growing a file past `ulimit -f` would raise SIGXFSZ, which kills.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    return SystemError("reserve space for", path, EFBIG);
  }
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
  if (error != 0) return SystemError("reserve space for", path, error);
  return Map(file, bytes, PROT_READ | PROT_WRITE, path);
}

absl::StatusOr<Mapping> Mapping::Reserve(const std::string& path, int flags, size_t bytes) {
  SUMMARYD_ASSIGN_OR_RETURN(const Fd file, OpenRegularFile(path, O_RDWR | flags));
  return Reserve(file, bytes, path);
}

absl::StatusOr<Mapping> Mapping::Read(const std::string& path) {
  SUMMARYD_ASSIGN_OR_RETURN(const Fd file, OpenRegularFile(path, O_RDONLY));
  struct stat info{};
  if (fstat(file.get(), &info) != 0) return SystemError("inspect", path);
  return Map(file, static_cast<size_t>(info.st_size), PROT_READ, path);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Bump(std::atomic<uint32_t>& word) {
  ++word;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void WaitForBump(std::atomic<uint32_t>& word, uint32_t seen, Duration timeout) {
  if (timeout <= Duration::zero()) return;
  const timespec relative = absl::ToTimespec(absl::FromChrono(timeout));
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &relative, nullptr, 0);
}

}  // namespace summaryd::spool
