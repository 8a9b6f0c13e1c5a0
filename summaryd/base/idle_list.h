#pragma once

#include <algorithm>
#include <cstddef>
#include <map>

#include "runtime/base/clock.h"
#include "runtime/base/mutex.h"
#include "summaryd/base/executor.h"

namespace summaryd {

// Bounds the size of a set by evicting the member that has been idle the longest. Thread-safe.
class IdleList {
 public:
  explicit IdleList(size_t capacity) : capacity_(capacity) {}

  // Adds `thing`, or notes that it is in use. `evict` runs, on any thread, if it has to go.
  void Touch(const void* thing, Task evict) {
    Task evicted;
    {
      const MutexLock lock(mutex_);
      entries_[thing] = {.used = Now(), .evict = std::move(evict)};
      if (entries_.size() <= capacity_) return;
      const auto oldest = std::ranges::min_element(
          entries_, {}, [](const auto& entry) { return entry.second.used; });
      evicted = std::move(entries_.extract(oldest).mapped().evict);
    }
    evicted();
  }

  void Remove(const void* thing) {
    const MutexLock lock(mutex_);
    entries_.erase(thing);
  }

 private:
  struct Entry {
    Instant used;
    Task evict;
  };

  size_t capacity_;
  Mutex mutex_;
  std::map<const void*, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
