#include "summaryd/store/run_folders.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/events/event_reader.h"

namespace summaryd {

namespace {

constexpr FolderRole kHome = v1::StreamHeader::FOLDER_ROLE_HOME;
constexpr FolderRole kBeside = v1::StreamHeader::FOLDER_ROLE_BESIDE;
constexpr FolderRole kLate = v1::StreamHeader::FOLDER_ROLE_LATE;

// A side folder is named after the attempt that made it.
std::string SideFolderName(FolderRole role, uint64_t attempt_id) {
  return (role == kLate ? "late_" : "job_") + Hex(attempt_id).substr(0, 8);
}

std::string Joined(const std::string& path, const std::string& name) {
  return path.empty() || name.empty() ? path + name : path + "/" + name;
}

bool HasDataOf(const v1::FolderIndex& index, uint64_t attempt_id) {
  return std::ranges::any_of(index.streams(), [&](const auto& entry) {
    return entry.second.attempt_id() == attempt_id && entry.second.data_sequence() > 0;
  });
}

}  // namespace

FolderRole RoleOf(const std::string& name, const v1::StreamHeader& stored) {
  if (stored.has_folder_role()) return stored.folder_role();
  // A file with no role was made by the stream that it names first, so the name can be verified.
  for (const FolderRole role : {kBeside, kLate}) {
    if (name == SideFolderName(role, stored.attempt_id())) return role;
  }
  return kHome;
}

FolderRole RoleOf(Disk& disk, const Location& folder) {
  const auto directory = disk.Open(folder, Disk::IfMissing::kFail);
  if (!directory.ok()) return kHome;
  std::optional<FolderRole> role;
  for (const std::string& name : (*directory)->List().value_or(std::vector<std::string>())) {
    if (role || !IsOurEventFile(name)) continue;
    const auto file = (*directory)->Open(name, Directory::Mode::kRead);
    if (!file.ok()) continue;
    FrameScanner().Scan(
        (*file)->Read(0, 32 * kKiB).value_or(""),
        EventsOfFrames([&](const Event& event, uint64_t, uint64_t) {
          if (v1::StreamHeader header;
              !role && !event.stream.empty() && header.ParseFromString(std::string(event.stream)))
            role = RoleOf(std::filesystem::path(folder.path()).filename(), header);
        }));
  }
  return role.value_or(kHome);
}

Location RunFolders::LocationOf(const std::string& path) const {
  return path.empty() ? base_->Get() : base_->Get().Below(path);
}

absl::StatusOr<std::vector<RunFolders::Candidate>> RunFolders::CandidatesFor(
    const v1::StreamHeader& header, bool late) {
  const std::string home =
      Joined(header.rank() == 0 ? "" : absl::StrCat("rank_", header.rank()), header.subrun());
  const auto exists = [&](const std::string& path) {
    return disk_->Open(LocationOf(path), Disk::IfMissing::kFail).ok();
  };
  std::vector<Candidate> candidates = {{.role = kHome, .path = home, .index = {}}};
  const std::string own = Joined(home, SideFolderName(kBeside, header.attempt_id()));
  if (const auto directory = disk_->Open(LocationOf(home), Disk::IfMissing::kFail);
      directory.ok()) {
    for (const std::string& name : (*directory)->List().value_or(std::vector<std::string>())) {
      const std::string path = Joined(home, name);
      if (name.starts_with("job_") && path != own && RoleOf(*disk_, LocationOf(path)) == kBeside)
        candidates.push_back({.role = kBeside, .path = path, .index = {}});
    }
  }
  candidates.push_back({.role = kBeside, .path = own, .index = {}});
  if (const std::string path = Joined(home, SideFolderName(kLate, header.attempt_id()));
      late || exists(path))
    candidates.push_back({.role = kLate, .path = path, .index = {}});
  // Usually there is no side folder, and opening the home folder reads its index.
  if (candidates.size() == 2 && !exists(own)) return candidates;
  for (Candidate& candidate : candidates) SUMMARYD_RETURN_IF_ERROR(ReadIndex(candidate));
  return candidates;
}

absl::Status RunFolders::ReadIndex(Candidate& candidate) {
  const auto directory = disk_->Open(LocationOf(candidate.path), Disk::IfMissing::kFail);
  if (absl::IsNotFound(directory.status())) return absl::OkStatus();
  SUMMARYD_RETURN_IF_ERROR(directory.status());
  SUMMARYD_ASSIGN_OR_RETURN(candidate.index, RecoverIndex(**directory));
  return absl::OkStatus();
}

absl::StatusOr<Placement> RunFolders::Place(const v1::StreamHeader& header, bool late,
                                            std::optional<uint64_t> first_tag) {
  SUMMARYD_ASSIGN_OR_RETURN(std::vector<Candidate> candidates, CandidatesFor(header, late));
  const auto preference = [&](const Candidate& candidate) {
    if (candidate.role == kLate) return 0;
    if (candidate.role == kHome) return 3;
    if (HasDataOf(candidate.index, header.attempt_id())) return 1;
    return first_tag && candidate.index.tag_kinds().contains(*first_tag) ? 2 : 4;
  };
  std::multimap<int, Candidate*> by_preference;
  for (Candidate& candidate : candidates) by_preference.emplace(preference(candidate), &candidate);
  Placement placement;
  for (const auto& [rank, candidate] : by_preference) {
    placement.role = candidate->role;
    placement.path = candidate->path;
    SUMMARYD_ASSIGN_OR_RETURN(placement.folder, Open(candidate->path));
    if (placement.folder || candidate->role == kLate) break;
    // The other daemon may have stored some of this stream since the index was read.
    SUMMARYD_RETURN_IF_ERROR(ReadIndex(*candidate));
  }
  if (!placement.folder) {
    return absl::UnavailableError("another daemon is writing " + LocationOf(placement.path).path());
  }
  const v1::FolderIndex& chosen = placement.folder->index();
  const bool may_move =
      placement.role == kHome && !first_tag && !HasDataOf(chosen, header.attempt_id());
  for (const Candidate& other : candidates) {
    if (other.path == placement.path) continue;
    v1::Positions& at = placement.elsewhere;
    at.set_data(std::max(at.data(), StoredThrough(other.index, header.stream_id(), v1::LANE_DATA)));
    at.set_urgent(
        std::max(at.urgent(), StoredThrough(other.index, header.stream_id(), v1::LANE_URGENT)));
    for (const auto& [tag, kind] : other.index.tag_kinds()) {
      if (may_move && !chosen.tag_kinds().contains(tag)) placement.tags_beside.insert(tag);
    }
  }
  v1::StreamHeader stored = header;
  stored.set_folder_role(placement.role);
  base_->Get();  // The folder exists now, so its renames can be followed.
  absl::Status status = placement.folder->Join(stored);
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
  folders_.erase(placement.path);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Folder>> RunFolders::Open(const std::string& path) {
  const auto known = folders_.find(path);
  if (known != folders_.end() && known->second->Check().ok()) return known->second;
  SUMMARYD_ASSIGN_OR_RETURN(
      std::shared_ptr<Folder> folder,
      Folder::Open(*disk_, LocationOf(path),
                   known == folders_.end() ? std::nullopt : known->second->suspect_tail()));
  if (folder) folders_[path] = folder;
  return folder;
}

bool HasLaterAttempt(const Folder& folder, uint64_t attempt_id, double ended_unix_seconds) {
  return std::ranges::any_of(folder.index().streams(), [&](const auto& entry) {
    const v1::FolderIndex::Stream& stream = entry.second;
    return stream.attempt_id() != attempt_id && stream.data_sequence() > 0 &&
           stream.started_unix_seconds() > ended_unix_seconds;
  });
}

}  // namespace summaryd
