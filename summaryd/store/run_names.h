#pragma once

#include <map>
#include <string>

#include "runtime/base/mutex.h"
#include "runtime/base/names.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Gives each run name of a logdir to the first user and log_dir that ask for it. The claim is a
// file in the run's folder, so it outlives the daemon. Calls for different names may run at once,
// and a folder that hangs holds up no other name.
class RunNames {
 public:
  RunNames(Disk& disk, std::string logdir) : disk_(&disk), logdir_(std::move(logdir)) {}

  // The folder for a stream: `name`, or that with a suffix which depends on the stream's owner
  // alone. Never fails: trouble with the disk shows when the folder is opened.
  Location Resolve(const RunName& name, const v1::StreamHeader& header);

 private:
  Disk* disk_;
  std::string logdir_;
  Mutex mutex_;
  // Claims that the disk would not take.
  std::map<std::string, std::string> unsaved_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
