#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/base/posix.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Records in the logdir which streams have not exited, so that a restarted daemon can report those
// that never return as lost. Daemons may share a logdir: each locks one byte of a file while it
// runs, and each stream's file names that byte. Errors are ignored, because storing the run reports
// them. Thread-safe.
class OpenStreams {
 public:
  explicit OpenStreams(std::string logdir);

  // Takes over the streams of the daemons that are gone, and returns them.
  std::vector<v1::OpenStream> TakeOver() const;

  void Save(v1::OpenStream stream) const;
  void Remove(uint64_t stream_id) const;
  // Whether the stream has connected to another daemon, which is then responsible for it.
  bool HasMoved(uint64_t stream_id) const;

 private:
  std::string PathOf(uint64_t stream_id) const;

  std::string logdir_;
  int id_;
  Fd lock_;
};

}  // namespace summaryd
