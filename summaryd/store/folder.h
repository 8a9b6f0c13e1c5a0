#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "summaryd/events/event_encoder.h"
#include "summaryd/store/disk.h"
#include "summaryd/store/folder_index.h"

namespace summaryd {

// One TensorBoard run on disk, whose lock this object holds: one growing event file, append only.
// Not thread-safe.
//
// TensorBoard cannot read past a torn record, so the first I/O error is final: the lock is given
// up, and later calls return the error. A new Folder recovers what is whole and starts a new file.
class Folder {
 public:
  // Null if another daemon holds the lock. Creates no event file yet.
  static absl::StatusOr<std::unique_ptr<Folder>> Open(
      Disk& disk, const Location& location, const std::optional<SuspectTail>& suspect = {});

  // Comes before a stream's records, and starts the event file if need be.
  absl::Status Join(const v1::StreamHeader& header);

  // Queues `record`, which has passed ParseRecord(), for Flush(). An error refuses this record
  // alone. A tag that already holds another kind would break its card, so the record goes under a
  // longer one, which is returned; the result is otherwise empty.
  absl::StatusOr<std::string> Add(v1::Record& record, const Position& position,
                                  const Annotation* annotation = nullptr);
  // The fast path, for a tag that Add() has already stored a scalar under. Returns false for any
  // other.
  bool TryAdd(const PlainScalar& scalar, uint64_t stream_id);
  // An event that another writer encoded, of the data lane.
  void AddForeign(std::string_view event, uint64_t stream_id, uint64_t sequence,
                  const Annotation* annotation);

  // On success, readers can see all that was added.
  absl::Status Flush();
  // On success, it is on stable storage too.
  absl::Status Sync();
  // Syncs, and gives up the lock. The last attempt to have joined may append to the file again.
  absl::Status Close();

  // Also finds out if the file was deleted.
  absl::Status Check();

  // Includes what is queued.
  const v1::FolderIndex& index() const { return index_; }
  const std::optional<SuspectTail>& suspect_tail() const { return suspect_tail_; }
  const Location& location() const { return location_; }

 private:
  Folder(Location location, std::unique_ptr<Directory> directory, v1::FolderIndex index)
      : location_(std::move(location)),
        directory_(std::move(directory)),
        index_(std::move(index)) {}

  absl::Status StartFile(const v1::StreamHeader& header);
  // Whether `tag` holds `kind`, or is new and now does.
  absl::StatusOr<bool> ClaimTag(const std::string& tag, v1::Record::KindCase kind);
  // Notes that the next event is of that stream. Returns the id to write, which is 0 if the last
  // event was of the same stream.
  uint64_t IdToStamp(uint64_t stream_id);
  absl::Status Fail(absl::Status status);
  void Checkpoint();

  Location location_;
  std::unique_ptr<Directory> directory_;
  std::unique_ptr<File> file_;
  v1::FolderIndex index_;                           // Its offset is the end of what was flushed.
  v1::FolderIndex::Stream* last_stream_ = nullptr;  // In index_. Null after a Join().
  absl::flat_hash_set<std::string> scalar_tags_;
  std::string queued_;
  size_t last_flush_bytes_ = 0;
  uint64_t last_attempt_ = 0;
  uint64_t synced_bytes_ = 0;
  uint64_t next_checkpoint_bytes_ = 0;
  bool name_synced_ = false;
  absl::Status first_error_;
  std::optional<SuspectTail> suspect_tail_;
};

// The highest sequence number that `index` holds from one lane of a stream.
uint64_t StoredThrough(const v1::FolderIndex& index, uint64_t stream_id, v1::Lane lane);

}  // namespace summaryd
