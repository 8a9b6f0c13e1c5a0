// Files mapped into several processes, and waiting on words in them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "runtime/base/clock.h"
#include "runtime/base/posix.h"

namespace summaryd::spool {

// Owns a shared mapping. It outlives the descriptor that it was made from.
class Mapping {
 public:
  // Maps the first `bytes` of `file` for writing, after reserving their blocks: a store into a
  // hole on a full disk would be a SIGBUS. `path` is for errors.
  static absl::StatusOr<Mapping> Reserve(const Fd& file, size_t bytes, const std::string& path);

  // The same for the file at `path`, opened with O_RDWR and `flags`.
  static absl::StatusOr<Mapping> Reserve(const std::string& path, int flags, size_t bytes);

  // Maps a whole file for reading.
  static absl::StatusOr<Mapping> Read(const std::string& path);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  char* data() const { return data_; }
  size_t size() const { return size_; }
  std::string_view bytes() const { return {data_, size_}; }

  template <typename T>
  T& As() const {
    return *reinterpret_cast<T*>(data_);
  }

 private:
  static absl::StatusOr<Mapping> Map(const Fd& file, size_t bytes, int protection,
                                     const std::string& path);

  char* data_ = nullptr;
  size_t size_ = 0;
};

// Increments `word` and wakes those who wait on it, in any process.
void Bump(std::atomic<uint32_t>& word);

// Returns when `word` is no longer `seen`, a signal arrives, or `timeout` has passed.
void WaitForBump(std::atomic<uint32_t>& word, uint32_t seen, Duration timeout);

}  // namespace summaryd::spool
