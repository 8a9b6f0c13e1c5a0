#include "runtime/spool/stream_reader.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/spool/root.h"

namespace summaryd::spool {

absl::StatusOr<StreamReader> StreamReader::Open(std::shared_ptr<JobDir> job, uint64_t id) {
  StreamReader reader;
  reader.id_ = id;
  reader.path_ = StreamPath(job->path(), id);
  reader.job_ = std::move(job);
  SUMMARYD_RETURN_IF_ERROR(reader.ReadHeader());
  SUMMARYD_RETURN_IF_ERROR(reader.MapControl());
  return reader;
}

absl::Status StreamReader::ReadHeader() {
  SUMMARYD_ASSIGN_OR_RETURN(std::vector<std::string> names, ListDirectory(path_));
  // Each segment starts with a copy of the header.
  std::ranges::partition(names, [](const std::string& name) { return name == "header"; });
  for (const std::string& name : names) {
    const absl::StatusOr<Mapping> file = Mapping::Read(path_ + "/" + name);
    if (absl::IsResourceExhausted(file.status())) return file.status();
    const std::optional<Preamble> preamble =
        file.ok() ? ParsePreamble(file->bytes()) : std::nullopt;
    if (!preamble) continue;
    if (preamble->version > kFormatVersion) {
      return absl::UnimplementedError(
          absl::StrFormat("%s has spool format %d, and this release reads up to %d", path_,
                          preamble->version, kFormatVersion));
    }
    header_ = preamble->stream_header;
    return absl::OkStatus();
  }
  return absl::DataLossError(path_ + " has no whole header, so its run is unknown");
}

absl::Status StreamReader::MapControl() {
  const std::string path = path_ + "/control";
  SUMMARYD_ASSIGN_OR_RETURN(control_file_, OpenRegularFile(path, O_RDWR | O_CREAT));
  SUMMARYD_ASSIGN_OR_RETURN(control_, Mapping::Reserve(control_file_, sizeof(StreamControl), path));
  if (!control_.bytes().starts_with(StreamControl::kMagic) && !ByteIsLocked(control_file_, 0)) {
    // The damage also lost how the writer ended. Assume a normal end, since a guess of a crash
    // could be a false alarm.
    std::fill_n(control_.data(), control_.size(), 0);
    InitializeControl(control(), /*death_is_normal=*/true);
  }
  return absl::OkStatus();
}

bool StreamReader::WriterEnded() const {
  return control().closed == 1 || !ByteIsLocked(control_file_, 0);
}

LaneReader StreamReader::Unsynced(Lane lane) const {
  return {path_, id_, lane, control().synced[lane].Load()};
}

void StreamReader::Release(Lane lane, uint64_t synced) {
  if (synced <= control().synced[lane].Load()) return;
  control().synced[lane].Store(synced);
  const auto segments = ListSegments(path_, lane).value_or(std::vector<SegmentName>());
  for (size_t i = 1; i < segments.size() && segments[i].first_sequence <= synced + 1; ++i) {
    // Until the next segment has its preamble, making it may still fail, and the writer would then
    // stay on this one.
    if (segments[i].first_sequence > synced) {
      const absl::StatusOr<Mapping> next = Mapping::Read(path_ + "/" + segments[i].Format(lane));
      if (!next.ok() || !ParsePreamble(next->bytes())) return;
    }
    RemoveSegment(lane, segments[i - 1]);
  }
}

void StreamReader::RemoveSegment(Lane lane, const SegmentName& name) {
  const std::string path = path_ + "/" + name.Format(lane);
  if (struct stat info{}; stat(path.c_str(), &info) == 0 && unlink(path.c_str()) == 0) {
    job_->page().used_bytes -= info.st_size;
  }
}

void StreamReader::RemoveSegments() {
  for (const Lane lane : kLanes) {
    for (const SegmentName& name : ListSegments(path_, lane).value_or(std::vector<SegmentName>())) {
      RemoveSegment(lane, name);
    }
  }
}

void StreamReader::Remove() {
  // Renamed first, so that a kill cannot leave what looks like a damaged stream.
  const std::string doomed = job_->path() + "/old-" + Hex(id_);
  if (rename(path_.c_str(), doomed.c_str()) == 0) path_ = doomed;
  RemoveSegments();
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace summaryd::spool
