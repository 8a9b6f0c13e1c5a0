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

// A logdir's hold on one source.
struct Attachment {
  Fd lock;
  v1::AttachStart start;
};

// Fails if another process has it. The first time, `listing` becomes the source's past.
absl::StatusOr<Attachment> Attach(const std::string& logdir, const std::string& source_name,
                                  const Listing& listing);

// The run that the source's file `path` goes to.
Location LocationOf(const std::string& logdir, const std::string& path);

// Whether it has no event file of ours, and no folder that stands in for it. False if that cannot
// be told.
bool LacksMirror(Disk& disk, const Location& run);

// Empty if there is none, or it is damaged: the file is then read again, and nothing is doubled.
absl::StatusOr<v1::AttachPosition> LoadPosition(Disk& disk, const Location& run,
                                                const std::string& path);
absl::Status SavePosition(Disk& disk, const Location& run, const std::string& source_name,
                          const std::string& path, v1::AttachPosition position);
// Sets it back to the file's start, as the same stream. False if it is there already.
absl::StatusOr<bool> RewindPosition(Disk& disk, const Location& run, const std::string& source_name,
                                    const std::string& path);

// The files of that source whose jobs were alive when their positions were last saved.
std::vector<std::string> PathsOfLiveFiles(const std::string& logdir,
                                          const std::string& source_name);

}  // namespace summaryd
