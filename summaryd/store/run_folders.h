#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "summaryd/store/folder.h"

namespace summaryd {

// Whether a folder is named as those of kBeside and kLate are.
bool IsStandInFolder(std::string_view name);

// Where a stream writes.
struct Placement {
  enum class Kind : uint8_t {
    kHome,    // The run's folder, or its rank's.
    kBeside,  // A sub-run, since another daemon holds that.
    kLate,    // A sub-run, since a later attempt has written there.
  };

  Kind kind = Kind::kHome;
  std::shared_ptr<Folder> folder;
  // What the stream has stored, and synced, in the folders that it does not write now.
  v1::Positions elsewhere;
};

// The open folders of one run, shared by its streams. Not thread-safe.
class RunFolders {
 public:
  RunFolders(Disk& disk, Location base) : disk_(&disk), base_(std::move(base)) {}

  // Picks a stream's folder and joins it. A stream that has a sub-run stays in it.
  absl::StatusOr<Placement> Place(const v1::StreamHeader& header, bool late);

  // Syncs the folder, and closes it if no other stream has it.
  absl::Status Leave(Placement placement);

 private:
  absl::StatusOr<std::shared_ptr<Folder>> Open(const Location& location);
  // Adds what the folder holds of the stream to `positions`.
  absl::Status Peek(const Location& location, uint64_t stream_id, v1::Positions& positions);

  Disk* disk_;
  Location base_;
  // By relative path. One that failed stays until it is opened again, to pass on its suspect tail.
  std::map<std::string, std::shared_ptr<Folder>> folders_;
};

// Whether an attempt that began after `ended_unix_seconds` has logged to the folder. The old steps
// of an attempt that ended then would erase its points in TensorBoard.
bool HasLaterAttempt(const Folder& folder, uint64_t attempt_id, double ended_unix_seconds);

}  // namespace summaryd
