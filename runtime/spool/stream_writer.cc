#include "runtime/spool/stream_writer.h"

#include <sys/stat.h>

#include <filesystem>

#include "runtime/base/cgroup.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/spool/root.h"
#include "runtime/spool/roster.h"

namespace summaryd::spool {

absl::StatusOr<std::unique_ptr<StreamWriter>> StreamWriter::Create(std::shared_ptr<JobDir> job,
                                                                   uint64_t id,
                                                                   std::string_view header,
                                                                   bool death_is_normal) {
  std::unique_ptr<StreamWriter> writer(new StreamWriter(std::move(job)));
  LaneWriter::Stream& stream = writer->stream_;
  stream.job = writer->job_.get();
  stream.id = id;
  stream.preamble = EncodePreamble(header);
  // Made under another name, so that the Shipper never sees half a stream.
  stream.path = stream.job->path() + "/new-" + Hex(id);
  const std::string path = StreamPath(stream.job->path(), id);
  absl::Status status = writer->MakeFiles(death_is_normal);
  if (status.ok()) AddToRoster(stream.path);
  if (status.ok() && rename(stream.path.c_str(), path.c_str()) != 0) {
    status = SystemError("create", path);
  }
  if (!status.ok()) {
    std::error_code ignored;
    std::filesystem::remove_all(stream.path, ignored);
    return status;
  }
  stream.path = path;
  ++stream.job->page().streams_made;
  stream.job->Ring();
  return writer;
}

absl::Status StreamWriter::MakeFiles(bool death_is_normal) {
  if (mkdir(stream_.path.c_str(), 0700) != 0) return SystemError("create", stream_.path);
  SUMMARYD_ASSIGN_OR_RETURN(
      const Mapping header,
      Mapping::Reserve(stream_.path + "/header", O_CREAT, stream_.preamble.size()));
  stream_.preamble.copy(header.data(), header.size());

  const std::string control_path = stream_.path + "/control";
  SUMMARYD_ASSIGN_OR_RETURN(control_,
                            Mapping::Reserve(control_path, O_CREAT, sizeof(StreamControl)));
  stream_.control = &control_.As<StreamControl>();
  InitializeControl(control(), death_is_normal);
  control().alive_unix_seconds = UnixSeconds();
  OomKills& kills = control().oom_kills;
  static const auto* const kOomKillFile = new std::string(FindOomKillFile());
  kills.file.Store(*kOomKillFile);
  kills.outlived = kills.last_read = ReadOomKills(kills.file.Load()).value_or(0);
  SUMMARYD_ASSIGN_OR_RETURN(alive_, OpenRegularFile(control_path, O_RDWR));
  SUMMARYD_RETURN_IF_ERROR(TryLockByte(alive_, 0, LockKind::kExclusive).status());

  // In a full spool the stream still opens, so that its drops are recorded.
  urgent_.Reserve(Weight::kUrgent).IgnoreError();
  return absl::OkStatus();
}

bool StreamWriter::Repair() {
  data_.RestoreIfDeleted();
  urgent_.RestoreIfDeleted();
  return !alive_.Unlinked() && !job_->Removed();
}

uint32_t StreamWriter::RequestFlush() {
  control().findings_held_until_unix_seconds = 0;
  data_.FlushGap();
  urgent_.FlushGap();
  const uint32_t request = ++control().flush_requested;
  job_->RingUrgently();
  return request;
}

void StreamWriter::Close(std::string_view exit) {
  control().exit.Store(exit);
  control().alive_unix_seconds = UnixSeconds();
  control().closed = 1;
  Disown();
  job_->RingUrgently();
}

void StreamWriter::Disown() {
  data_.Unmap();
  urgent_.Unmap();
  alive_ = Fd();
}

}  // namespace summaryd::spool
