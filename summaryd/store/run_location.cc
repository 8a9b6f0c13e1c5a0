#include "summaryd/store/run_location.h"

#include <fcntl.h>

namespace summaryd {

Location RunLocation::Get() {
  const MutexLock lock(mutex_);
  const std::string path = folder_.Path();
  if (path.empty()) {
    folder_ = Fd(open(location_.path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    // A symlink would lead the run out of the logdir.
    if (folder_.Path() != location_.path()) folder_ = Fd();
  } else if (!location_.relative.empty() && path.starts_with(location_.root + "/")) {
    location_.relative = path.substr(location_.root.size() + 1);
  } else {
    location_ = {.root = path, .relative = ""};
  }
  return location_;
}

}  // namespace summaryd
