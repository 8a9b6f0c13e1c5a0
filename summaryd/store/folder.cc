#include "summaryd/store/folder.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/clock.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/event_file_name.h"

namespace summaryd {
namespace {

// Bounds what a restart has to read of each folder.
constexpr uint64_t kCheckpointBytes = 8 * kMiB;

// Text counts as one kind whether it comes as text or as a tensor, as it does in RecoverIndex().
v1::Record::KindCase KindOf(const v1::Record& record) {
  return record.tensor().plugin() == "text" ? v1::Record::kText : record.kind_case();
}

bool HasCard(const v1::Record& record) {
  return record.has_scalar() || record.has_histogram() || record.has_image() || record.has_text() ||
         record.has_audio() || record.has_tensor();
}

}  // namespace

uint64_t StoredThrough(const v1::FolderIndex& index, uint64_t stream_id, v1::Lane lane) {
  const auto stream = index.streams().find(stream_id);
  if (stream == index.streams().end()) return 0;
  return lane == v1::LANE_DATA ? stream->second.data_sequence() : stream->second.urgent_sequence();
}

absl::StatusOr<std::unique_ptr<Folder>> Folder::Open(Disk& disk, const Location& location,
                                                     const std::optional<SuspectTail>& suspect) {
  SUMMARYD_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory,
                            disk.Open(location, Disk::IfMissing::kCreate));
  SUMMARYD_ASSIGN_OR_RETURN(const bool locked, directory->TryLock());
  if (!locked) return nullptr;
  SUMMARYD_ASSIGN_OR_RETURN(v1::FolderIndex index, RecoverIndex(*directory, suspect));
  std::unique_ptr<Folder> folder(new Folder(location, std::move(directory), std::move(index)));
  folder->suspect_tail_ = suspect;
  return folder;
}

absl::Status Folder::Join(const v1::StreamHeader& header) {
  SUMMARYD_RETURN_IF_ERROR(first_error_);
  bool is_new_file = false;
  if (!file_) {
    if (absl::Status status = StartFile(header); !status.ok()) return Fail(std::move(status));
    is_new_file = index_.offset_bytes() == 0;
  }
  last_attempt_ = header.attempt_id();
  last_stream_ = nullptr;
  // Each file names a stream, so that a reader of that file alone knows the folder's role.
  if (!index_.streams().contains(header.stream_id()) || is_new_file) {
    v1::FolderIndex::Stream& stream = (*index_.mutable_streams())[header.stream_id()];
    stream.set_attempt_id(header.attempt_id());
    stream.set_started_unix_seconds(header.started_unix_seconds());
    AppendStreamEvent(header, UnixSeconds(), queued_);
  }
  return absl::OkStatus();
}

absl::Status Folder::StartFile(const v1::StreamHeader& header) {
  SUMMARYD_ASSIGN_OR_RETURN(std::vector<std::string> names, directory_->List());
  std::erase_if(names, [](const std::string& name) { return !IsEventFile(name); });
  const double now = UnixSeconds();

  // Our last file goes on if it was closed cleanly, or is empty: a full disk would otherwise get
  // an empty file with every retry.
  const bool resumable =
      index_.has_closed_by_attempt() && index_.closed_by_attempt() == header.attempt_id();
  if (!names.empty() && names.back() == index_.file() &&
      (resumable || index_.offset_bytes() == 0)) {
    auto file = directory_->Open(index_.file(), Directory::Mode::kAppend);
    if (file.ok() && (*file)->Size().value_or(~uint64_t{0}) == index_.offset_bytes()) {
      file_ = *std::move(file);
      names.pop_back();
    }
  }
  if (!file_) {
    const std::string name =
        NextEventFileName(names, static_cast<int64_t>(now), HostName(), header.filename_suffix());
    SUMMARYD_ASSIGN_OR_RETURN(file_, directory_->Open(name, Directory::Mode::kCreate));
    index_.set_file(name);
    index_.set_offset_bytes(0);
  }
  index_.clear_closed_by_attempt();
  synced_bytes_ = index_.offset_bytes();
  if (index_.offset_bytes() > 0) return absl::OkStatus();
  AppendVersionEvent(now, queued_);
  // The Python loader ignores a run's first START and purges on later ones. After another writer's
  // files this one might not be the first, and would then wipe the run.
  if (names.empty()) {
    AppendStartEvent(0, now, queued_);
    index_.set_primed(true);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Folder::ClaimTag(const std::string& tag, v1::Record::KindCase kind) {
  const uint64_t hash = StableHash(tag);
  if (const auto known = index_.tag_kinds().find(hash); known != index_.tag_kinds().end()) {
    return known->second == kind;
  }
  if (index_.tag_kinds().size() >= kMaxTagsPerRun) {
    return Invalid("tag %s is over the limit of %d tags a run", Quoted(tag), kMaxTagsPerRun);
  }
  index_.mutable_tag_kinds()->insert({hash, kind});
  return true;
}

absl::StatusOr<std::string> Folder::Add(v1::Record& record, const Position& position,
                                        const Annotation* annotation) {
  const std::string text_tag = record.has_text() ? record.tag() + "/text_summary" : "";
  const std::string& tag = record.has_text() ? text_tag : record.tag();
  std::string renamed;
  if (HasCard(record)) {
    SUMMARYD_ASSIGN_OR_RETURN(bool claimed, ClaimTag(tag, KindOf(record)));
    if (!claimed) {
      renamed = absl::StrCat(
          tag, "/", v1::Record::descriptor()->FindFieldByNumber(record.kind_case())->name());
      SUMMARYD_ASSIGN_OR_RETURN(claimed, ClaimTag(renamed, KindOf(record)));
    }
    if (!claimed) return Invalid("tag %s already holds another kind of summary", Quoted(tag));
    if (record.has_scalar() && renamed.empty()) scalar_tags_.insert(tag);
  } else if (record.has_purge() && !index_.primed()) {
    // Write the START twice. TensorBoard ignores a run's first START, which this one may be.
    AppendStartEvent(record.step(), record.wall_time_unix_seconds(), queued_);
    index_.set_primed(true);
  }
  Position stamp = position;
  if (position.sequence != 0) stamp.stream_id = IdToStamp(position.stream_id);
  AppendRecordEvent(record, renamed.empty() ? tag : renamed, stamp, annotation, queued_);
  if (position.sequence != 0) {
    v1::FolderIndex::Stream& stream = *last_stream_;
    if (position.lane == v1::LANE_DATA) {
      stream.set_data_sequence(position.sequence);
    } else {
      stream.set_urgent_sequence(position.sequence);
    }
  }
  return renamed;
}

bool Folder::TryAdd(const PlainScalar& scalar, uint64_t stream_id) {
  if (!scalar_tags_.contains(absl::string_view(scalar.tag.data(), scalar.tag.size()))) return false;
  if (queued_.empty()) queued_.reserve(last_flush_bytes_);
  AppendScalarEvent(scalar, IdToStamp(stream_id), queued_);
  last_stream_->set_data_sequence(scalar.sequence);
  return true;
}

void Folder::AddForeign(std::string_view event, uint64_t stream_id, uint64_t sequence,
                        const Annotation* annotation) {
  AppendForeignEvent(event, IdToStamp(stream_id), sequence, annotation, queued_);
  last_stream_->set_data_sequence(sequence);
}

uint64_t Folder::IdToStamp(uint64_t stream_id) {
  if (last_stream_ != nullptr && stream_id == index_.last_stream_id()) return 0;
  index_.set_last_stream_id(stream_id);
  last_stream_ = &(*index_.mutable_streams())[stream_id];
  return stream_id;
}

absl::Status Folder::Check() {
  if (first_error_.ok() && file_ && file_->Deleted()) {
    return Fail(
        absl::NotFoundError(absl::StrFormat("the event file in %s was deleted", location_.path())));
  }
  return first_error_;
}

absl::Status Folder::Flush() {
  // Free the buffer each time, since a daemon has many folders and few of them are busy at once.
  const std::string bytes = std::exchange(queued_, std::string());
  if (bytes.empty() || !first_error_.ok()) return first_error_;
  last_flush_bytes_ = std::min(bytes.size() + (bytes.size() / 8), 256 * kKiB);
  if (absl::Status status = file_->Append(bytes); !status.ok()) return Fail(std::move(status));
  index_.set_offset_bytes(index_.offset_bytes() + bytes.size());
  return absl::OkStatus();
}

absl::Status Folder::Sync() {
  SUMMARYD_RETURN_IF_ERROR(Flush());
  if (!file_ || synced_bytes_ == index_.offset_bytes()) return absl::OkStatus();
  if (absl::Status status = file_->Sync(); !status.ok()) {
    suspect_tail_ = {.file = index_.file(), .synced_bytes = synced_bytes_};
    return Fail(std::move(status));
  }
  if (!std::exchange(name_synced_, true)) {
    if (absl::Status status = directory_->Sync(); !status.ok()) return Fail(std::move(status));
  }
  // Last, so that nothing in a deleted file is ever acked as synced.
  SUMMARYD_RETURN_IF_ERROR(Check());
  synced_bytes_ = index_.offset_bytes();
  if (synced_bytes_ >= next_checkpoint_bytes_) Checkpoint();
  return absl::OkStatus();
}

absl::Status Folder::Close() {
  SUMMARYD_RETURN_IF_ERROR(Sync());
  if (file_) {
    index_.set_closed_by_attempt(last_attempt_);
    Checkpoint();
  }
  Fail(absl::FailedPreconditionError("the folder is closed")).IgnoreError();
  return absl::OkStatus();
}

// Without an index a restart is only slower, so a failure here is no error.
void Folder::Checkpoint() {
  const size_t size = SaveIndex(*directory_, index_).value_or(0);
  next_checkpoint_bytes_ = synced_bytes_ + std::max<uint64_t>(kCheckpointBytes, 8 * size);
}

absl::Status Folder::Fail(absl::Status status) {
  first_error_ = std::move(status);
  file_.reset();
  directory_.reset();
  return first_error_;
}

}  // namespace summaryd
