#pragma once

#include <string>

#include "runtime/base/mutex.h"
#include "runtime/base/posix.h"
#include "summaryd/store/disk.h"

namespace summaryd {

// Where a run's folder is now. It follows the folder when someone renames it, or a folder above it.
// Thread-safe.
class RunLocation {
 public:
  explicit RunLocation(Location location) : location_(std::move(location)) {}

  // May block on the disk. A rename is noticed if an earlier call found the folder.
  Location Get();

 private:
  Mutex mutex_;
  Location location_ ABSL_GUARDED_BY(mutex_);
  Fd folder_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
