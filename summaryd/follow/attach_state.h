// What `attach` keeps on disk beside the event files and journals; docs/attach.md describes it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"
#include "summaryd/follow/source.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

inline constexpr uint32_t kAttachFormatVersion = 1;

// The lock and the starting point of one source in one logdir.
struct Attachment {
  Fd lock;
  v1::AttachStart start;
};

// Fails if another process has attached the source. The first time, `listing` is saved as the
// source's past.
absl::StatusOr<Attachment> Attach(const std::string& logdir, const std::string& source_name,
                                  const Listing& listing);

// The run that the source's file `path` goes to.
Location LocationOf(const std::string& logdir, const std::string& path);

// Whether the run has no event file of ours, in its folder or in a side folder. False if that
// cannot be told.
bool LacksMirror(Disk& disk, const Location& run);

// Empty if there is none, or it is damaged: the file is then read again, and nothing is doubled.
absl::StatusOr<v1::AttachPosition> LoadPosition(Disk& disk, const Location& run,
                                                const std::string& path);
absl::Status SavePosition(Disk& disk, const Location& run, const std::string& source_name,
                          const std::string& path, v1::AttachPosition position);
// Sets the position back to the file's start, as the same stream. Returns false if it is there
// already.
absl::StatusOr<bool> RewindPosition(Disk& disk, const Location& run, const std::string& source_name,
                                    const std::string& path);

// The files of that source whose jobs were alive when their positions were last saved.
std::vector<std::string> PathsOfLiveFiles(const std::string& logdir,
                                          const std::string& source_name);

}  // namespace summaryd
