// Learning what a folder holds. The event files are the truth; the index only says how much of
// them need not be read again.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// A file whose sync failed. The bytes past `synced_bytes` may read back now and be gone later, and
// a second sync would not say so.
struct SuspectTail {
  std::string file;
  uint64_t synced_bytes = 0;
};

// Reads the saved index and whatever the event files hold beyond it, and syncs what it read, so
// that all of the result may be acked as synced.
absl::StatusOr<v1::FolderIndex> RecoverIndex(Directory& directory,
                                             const std::optional<SuspectTail>& suspect = {});

// All that `index` covers must be synced. Returns the size of what was saved.
absl::StatusOr<size_t> SaveIndex(Directory& directory, const v1::FolderIndex& index);

}  // namespace summaryd
