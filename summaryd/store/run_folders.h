#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "summaryd/store/folder.h"
#include "summaryd/store/run_location.h"

namespace summaryd {

using FolderRole = v1::StreamHeader::FolderRole;

// The role of the folder called `name`, from a stream's header in one of its event files.
FolderRole RoleOf(const std::string& name, const v1::StreamHeader& stored);
// The same, from the disk. A folder with no event file of ours counts as a home.
FolderRole RoleOf(Disk& disk, const Location& folder);

// Where a stream writes.
struct Placement {
  FolderRole role = v1::StreamHeader::FOLDER_ROLE_HOME;
  std::string path;  // Below the run's folder. Empty for that folder itself.
  std::shared_ptr<Folder> folder;
  // What the stream has stored, and synced, in the folders that it does not write now.
  v1::Positions elsewhere;
  // While the stream has stored no data: the hashes of the tags that only a folder beside its home
  // has. A stream that starts with one of them belongs in that folder.
  absl::flat_hash_set<uint64_t> tags_beside;
};

// The open folders of one run, shared by its streams. Not thread-safe.
//
// A stream's home is the folder of its run, rank or sub-run. While another daemon is writing there,
// the stream goes to a folder beside it. Later streams share that folder, so a script that logs now
// and then to a live trainer's run makes one curve.
class RunFolders {
 public:
  // `base` outlives it.
  RunFolders(Disk& disk, RunLocation& base) : disk_(&disk), base_(&base) {}

  // Picks a stream's folder and joins it. A stream stays in a folder that has its data.
  absl::StatusOr<Placement> Place(const v1::StreamHeader& header, bool late,
                                  std::optional<uint64_t> first_tag = {});

  // Syncs the folder, and closes it if no other stream has it.
  absl::Status Leave(Placement placement);

 private:
  struct Candidate {
    FolderRole role;
    std::string path;
    v1::FolderIndex index;  // Empty if it has not been read, or the folder does not exist.
  };

  Location LocationOf(const std::string& path) const;
  // Returns the stream's home folder, and then its side folders.
  absl::StatusOr<std::vector<Candidate>> CandidatesFor(const v1::StreamHeader& header, bool late);
  absl::Status ReadIndex(Candidate& candidate);
  // Null if another daemon is writing there.
  absl::StatusOr<std::shared_ptr<Folder>> Open(const std::string& path);

  Disk* disk_;
  RunLocation* base_;
  // By path. One that failed stays until it is opened again, to pass on its suspect tail.
  std::map<std::string, std::shared_ptr<Folder>> folders_;
};

// Whether an attempt that began after `ended_unix_seconds` has logged to the folder. The old steps
// of an attempt that ended then would erase its points in TensorBoard.
bool HasLaterAttempt(const Folder& folder, uint64_t attempt_id, double ended_unix_seconds);

}  // namespace summaryd
