#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "runtime/base/mutex.h"
#include "summaryd/store/disk.h"
#include "summaryd/tb/event.pb.h"

namespace summaryd {

// A disk in memory that keeps track of what was synced. Thread-safe.
class FakeDisk final : public Disk {
 public:
  absl::StatusOr<std::unique_ptr<Directory>> Open(const Location& location,
                                                  IfMissing if_missing) override;

  // Writes fail once this many more bytes are written; without a number, they work again.
  void SetFreeBytes(std::optional<uint64_t> bytes);
  // As on Linux, the failure is reported once, and the bytes are still readable but never saved.
  void FailNextSync();

  // From here on, every write and sync fails.
  void CutPower();
  // Drops what was not synced. With `random`, a torn part of it may be left, as on a real disk.
  void Reboot(std::mt19937* random = nullptr);

  void Put(const std::string& path, const std::string& bytes);
  void Remove(const std::string& path);
  // By name.
  std::map<std::string, std::string> FilesIn(const std::string& folder);
  uint64_t bytes_read();

 private:
  class FakeFile;
  class FakeDirectory;

  struct Node {
    std::string bytes;
    size_t synced = 0;
    bool name_synced = false;
    bool never_saved = false;
    bool deleted = false;
  };

  absl::Status Write(Node& node, std::string_view bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::map<std::string, std::map<std::string, std::shared_ptr<Node>>> folders_
      ABSL_GUARDED_BY(mutex_);
  std::set<std::string> locked_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> free_bytes_ ABSL_GUARDED_BY(mutex_);
  bool fail_next_sync_ ABSL_GUARDED_BY(mutex_) = false;
  bool powered_ ABSL_GUARDED_BY(mutex_) = true;
  uint64_t bytes_read_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The events in a folder of any disk, as TensorBoard's Python loader reads them.
std::vector<tb::Event> EventsIn(Disk& disk, const std::string& folder);
std::vector<int64_t> StepsIn(Disk& disk, const std::string& folder,
                             const std::string& tag = "loss");

// 0, 1, ... count - 1.
std::vector<int64_t> FirstSteps(int64_t count);

}  // namespace summaryd
