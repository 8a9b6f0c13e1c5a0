#include "summaryd/store/run_folders.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"

namespace summaryd {

bool IsStandInFolder(std::string_view name) {
  return name.size() >= 12 && (name.starts_with("job_") || name.starts_with("late_"));
}

absl::StatusOr<Placement> RunFolders::Place(const v1::StreamHeader& header, bool late) {
  using enum Placement::Kind;
  Location home = header.rank() == 0 ? base_ : base_.Below(absl::StrCat("rank_", header.rank()));
  if (!header.subrun().empty()) home = home.Below(header.subrun());
  const std::string id = Hex(header.attempt_id()).substr(0, 8);
  const std::map<Placement::Kind, Location> candidates = {
      {kHome, home}, {kBeside, home.Below("job_" + id)}, {kLate, home.Below("late_" + id)}};
  const auto exists = [&](Placement::Kind kind) {
    return disk_->Open(candidates.at(kind), Disk::IfMissing::kFail).ok();
  };

  Placement placement;
  if (exists(kBeside)) placement.kind = kBeside;
  if (late || exists(kLate)) placement.kind = kLate;
  SUMMARYD_ASSIGN_OR_RETURN(placement.folder, Open(candidates.at(placement.kind)));
  if (!placement.folder && placement.kind == kHome) {
    placement.kind = kBeside;
    SUMMARYD_ASSIGN_OR_RETURN(placement.folder, Open(candidates.at(kBeside)));
  }
  if (!placement.folder) {
    return absl::UnavailableError("another daemon is writing " +
                                  candidates.at(placement.kind).path());
  }

  absl::Status status;
  for (const auto& [kind, location] : candidates) {
    if (kind < placement.kind)
      status.Update(Peek(location, header.stream_id(), placement.elsewhere));
  }
  if (status.ok()) status = placement.folder->Join(header);
  if (status.ok()) return placement;
  Leave(std::move(placement)).IgnoreError();
  return status;
}

absl::Status RunFolders::Leave(Placement placement) {
  const std::shared_ptr<Folder> folder = std::move(placement.folder);
  if (!folder) return absl::OkStatus();
  // Two references are this function's and the map's.
  if (folder.use_count() > 2) return folder->Sync();
  SUMMARYD_RETURN_IF_ERROR(folder->Close());
  folders_.erase(folder->location().relative);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Folder>> RunFolders::Open(const Location& location) {
  const auto known = folders_.find(location.relative);
  if (known != folders_.end() && known->second->Check().ok()) return known->second;
  SUMMARYD_ASSIGN_OR_RETURN(
      std::shared_ptr<Folder> folder,
      Folder::Open(*disk_, location,
                   known == folders_.end() ? std::nullopt : known->second->suspect_tail()));
  if (folder) folders_[location.relative] = folder;
  return folder;
}

absl::Status RunFolders::Peek(const Location& location, uint64_t stream_id,
                              v1::Positions& positions) {
  const auto directory = disk_->Open(location, Disk::IfMissing::kFail);
  if (absl::IsNotFound(directory.status())) return absl::OkStatus();
  SUMMARYD_RETURN_IF_ERROR(directory.status());
  SUMMARYD_ASSIGN_OR_RETURN(const v1::FolderIndex index, RecoverIndex(**directory));
  positions.set_data(std::max(positions.data(), StoredThrough(index, stream_id, v1::LANE_DATA)));
  positions.set_urgent(
      std::max(positions.urgent(), StoredThrough(index, stream_id, v1::LANE_URGENT)));
  return absl::OkStatus();
}

bool HasLaterAttempt(const Folder& folder, uint64_t attempt_id, double ended_unix_seconds) {
  return std::ranges::any_of(folder.index().streams(), [&](const auto& entry) {
    const v1::FolderIndex::Stream& stream = entry.second;
    return stream.attempt_id() != attempt_id && stream.data_sequence() > 0 &&
           stream.started_unix_seconds() > ended_unix_seconds;
  });
}

}  // namespace summaryd
