#include "summaryd/follow/attach_state.h"

#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/store/framing.h"

namespace summaryd {
namespace {

// By the file's own name, so that it holds wherever the source is mounted.
std::string PositionName(const std::string& path) {
  return ".summaryd-position-" + Hex(StableHash(std::filesystem::path(path).filename().string()));
}

template <typename Message>
absl::StatusOr<Message> Load(Directory& directory, const std::string& name) {
  const absl::StatusOr<std::string> bytes = directory.ReadFile(name, kMaxMessageBytes);
  if (absl::IsNotFound(bytes.status())) return Message();
  SUMMARYD_RETURN_IF_ERROR(bytes.status());
  Message message;
  if (!message.ParseFromString(std::string(ParseTfRecord(*bytes).payload))) return Message();
  if (message.format_version() > kAttachFormatVersion)
    return Invalid("%s is in format %d, from a later release", name, message.format_version());
  return message;
}

template <typename Message>
absl::Status Save(Directory& directory, const std::string& name, Message& message) {
  message.set_format_version(kAttachFormatVersion);
  std::string bytes;
  AppendFrame(message, bytes);
  return directory.Replace(name, bytes);
}

}  // namespace

absl::StatusOr<Attachment> Attach(const std::string& logdir, const std::string& source_name,
                                  const Listing& listing) {
  const std::string name = ".summaryd-attach-" + Hex(StableHash(source_name));
  SUMMARYD_ASSIGN_OR_RETURN(const auto directory, RealDisk().Open({.root = logdir, .relative = ""},
                                                                  Disk::IfMissing::kCreate));
  Attachment attachment;
  SUMMARYD_ASSIGN_OR_RETURN(attachment.lock,
                            OpenRegularFile(logdir + "/" + name + ".lock", O_RDWR | O_CREAT, 0666));
  if (!TryLockByte(attachment.lock, 0, LockKind::kExclusive).value_or(true))
    return Invalid("another attach already follows %s into %s", Printable(source_name, 600),
                   logdir);
  SUMMARYD_ASSIGN_OR_RETURN(attachment.start, Load<v1::AttachStart>(*directory, name));
  if (attachment.start.format_version() != 0) return attachment;
  attachment.start.set_unix_seconds(listing.now_unix_seconds);
  for (const SourceFile& file : listing.files)
    (*attachment.start.mutable_sizes())[StableHash(file.path)] = file.size;
  SUMMARYD_RETURN_IF_ERROR(Save(*directory, name, attachment.start));
  return attachment;
}

absl::StatusOr<v1::AttachPosition> LoadPosition(Disk& disk, const Location& run,
                                                const std::string& path) {
  const auto directory = disk.Open(run, Disk::IfMissing::kFail);
  if (absl::IsNotFound(directory.status())) return v1::AttachPosition();
  SUMMARYD_RETURN_IF_ERROR(directory.status());
  return Load<v1::AttachPosition>(**directory, PositionName(path));
}

absl::Status SavePosition(Disk& disk, const Location& run, const std::string& path,
                          v1::AttachPosition position) {
  SUMMARYD_ASSIGN_OR_RETURN(const auto directory, disk.Open(run, Disk::IfMissing::kFail));
  return Save(*directory, PositionName(path), position);
}

}  // namespace summaryd
