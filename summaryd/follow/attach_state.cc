#include "summaryd/follow/attach_state.h"

#include <algorithm>
#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/events/framing.h"
#include "summaryd/store/run_folders.h"

namespace summaryd {
namespace {

constexpr std::string_view kPositionPrefix = ".summaryd-position-";

// By the file's own name, so that it holds wherever the source is mounted.
std::string PositionName(const std::string& path) {
  return std::string(kPositionPrefix) +
         Hex(StableHash(std::filesystem::path(path).filename().string()));
}

template <typename Message>
absl::StatusOr<Message> Load(Directory& directory, const std::string& name) {
  const absl::StatusOr<std::string> bytes = directory.ReadFile(name, kMaxMessageBytes);
  if (absl::IsNotFound(bytes.status())) return Message();
  SUMMARYD_RETURN_IF_ERROR(bytes.status());
  auto message = ParseFramed<Message>(*bytes);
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

Location LocationOf(const std::string& logdir, const std::string& path) {
  const std::string run = RunOf(path);
  return {.root = logdir, .relative = run == "." ? "" : run};
}

bool LacksMirror(Disk& disk, const Location& run) {
  const auto directory = disk.Open(run, Disk::IfMissing::kFail);
  if (!directory.ok()) return absl::IsNotFound(directory.status());
  const absl::StatusOr<std::vector<std::string>> names = (*directory)->List();
  return names.ok() && std::ranges::none_of(*names, IsOurEventFile) &&
         std::ranges::none_of(*names, [&](const std::string& name) {
           return RoleOf(disk, run.Below(name)) != v1::StreamHeader::FOLDER_ROLE_HOME;
         });
}

absl::StatusOr<v1::AttachPosition> LoadPosition(Disk& disk, const Location& run,
                                                const std::string& path) {
  const auto directory = disk.Open(run, Disk::IfMissing::kFail);
  if (absl::IsNotFound(directory.status())) return v1::AttachPosition();
  SUMMARYD_RETURN_IF_ERROR(directory.status());
  return Load<v1::AttachPosition>(**directory, PositionName(path));
}

absl::Status SavePosition(Disk& disk, const Location& run, const std::string& source_name,
                          const std::string& path, v1::AttachPosition position) {
  SUMMARYD_ASSIGN_OR_RETURN(const auto directory, disk.Open(run, Disk::IfMissing::kFail));
  position.set_source(StableHash(source_name));
  position.set_path(path);
  return Save(*directory, PositionName(path), position);
}

absl::StatusOr<bool> RewindPosition(Disk& disk, const Location& run, const std::string& source_name,
                                    const std::string& path) {
  SUMMARYD_ASSIGN_OR_RETURN(const v1::AttachPosition old, LoadPosition(disk, run, path));
  if (old.offset_bytes() == 0) return false;
  v1::AttachPosition position;
  position.set_generation(old.generation());
  position.set_current(old.current());
  SUMMARYD_RETURN_IF_ERROR(SavePosition(disk, run, source_name, path, std::move(position)));
  return true;
}

std::vector<std::string> PathsOfLiveFiles(const std::string& logdir,
                                          const std::string& source_name) {
  std::vector<std::string> paths;
  ForEachFolder({.root = logdir, .relative = ""}, [&](const Location& folder) {
    const auto directory = RealDisk().Open(folder, Disk::IfMissing::kFail);
    if (!directory.ok()) return true;
    for (const std::string& name : (*directory)->List().value_or(std::vector<std::string>())) {
      if (!name.starts_with(kPositionPrefix)) continue;
      const auto position = Load<v1::AttachPosition>(**directory, name);
      if (position.ok() && !position->ended() && position->source() == StableHash(source_name))
        paths.push_back(position->path());
    }
    return true;
  });
  return paths;
}

}  // namespace summaryd
