#include "summaryd/daemon/open_streams.h"

#include <unistd.h>

#include <optional>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "summaryd/events/framing.h"
#include "summaryd/store/disk.h"

namespace summaryd {
namespace {

constexpr const char* kFolder = ".summaryd-streams";

std::optional<v1::OpenStream> Read(const std::string& path) {
  auto stream = ParseFramed<v1::OpenStream>(ReadSmallFile(path, kMiB).value_or(""));
  return stream.has_header() ? std::optional(std::move(stream)) : std::nullopt;
}

}  // namespace

OpenStreams::OpenStreams(std::string logdir)
    : logdir_(std::move(logdir)), id_(static_cast<int>(RandomId() >> 34U)) {
  absl::StatusOr<Fd> lock =
      OpenRegularFile(logdir_ + "/" + kFolder + ".lock", O_RDWR | O_CREAT, 0666);
  if (!lock.ok()) return;
  lock_ = *std::move(lock);
  TryLockByte(lock_, id_, LockKind::kExclusive).IgnoreError();
}

std::string OpenStreams::PathOf(uint64_t stream_id) const {
  return logdir_ + "/" + kFolder + "/" + Hex(stream_id);
}

std::vector<v1::OpenStream> OpenStreams::TakeOver() const {
  const std::string folder = logdir_ + "/" + kFolder + "/";
  std::vector<v1::OpenStream> streams;
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    const std::optional<v1::OpenStream> stream = Read(folder + name);
    if (!stream || name != Hex(stream->header().stream_id())) {
      unlink((folder + name).c_str());  // It is torn, or a temporary file that a kill left.
    } else if (!ByteIsLocked(lock_, static_cast<int>(stream->daemon_id()))) {
      Save(streams.emplace_back(*stream));
    }
  }
  return streams;
}

void OpenStreams::Save(v1::OpenStream stream) const {
  stream.set_daemon_id(id_);
  std::string bytes;
  AppendFrame(stream, bytes);
  const auto folder =
      RealDisk().Open({.root = logdir_, .relative = kFolder}, Disk::IfMissing::kCreate);
  if (folder.ok()) (*folder)->Replace(Hex(stream.header().stream_id()), bytes).IgnoreError();
}

void OpenStreams::Remove(uint64_t stream_id) const { unlink(PathOf(stream_id).c_str()); }

bool OpenStreams::HasMoved(uint64_t stream_id) const {
  const std::optional<v1::OpenStream> stream = Read(PathOf(stream_id));
  return stream && std::cmp_not_equal(stream->daemon_id(), id_);
}

}  // namespace summaryd
