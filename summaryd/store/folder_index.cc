#include "summaryd/store/folder_index.h"

#include <algorithm>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/status.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/events/event_reader.h"
#include "summaryd/events/framing.h"

namespace summaryd {
namespace {

constexpr const char* kIndexName = ".summaryd-index";

// The saved index, or an empty one if it is missing, damaged, or about files that are not there.
v1::FolderIndex LoadIndex(Directory& directory) {
  auto index =
      ParseFramed<v1::FolderIndex>(directory.ReadFile(kIndexName, kMaxMessageBytes).value_or(""));
  if (!IsOurEventFile(index.file()) || index.file().find('/') != std::string::npos) return {};
  const auto file = directory.Open(index.file(), Directory::Mode::kRead);
  if (!file.ok() || (*file)->Size().value_or(0) < index.offset_bytes()) return {};
  return index;
}

uint32_t KindOf(const EventValue& value) {
  using enum EventValue::Kind;
  if (value.kind == kScalar || value.plugin == "scalars") return v1::Record::kScalar;
  if (value.kind == kHistogram) return v1::Record::kHistogram;
  if (value.kind == kImage) return v1::Record::kImage;
  if (value.kind == kAudio) return v1::Record::kAudio;
  return value.plugin == "text" ? v1::Record::kText : v1::Record::kTensor;
}

void AddToIndex(const Event& event, v1::FolderIndex& index) {
  if (v1::StreamHeader header;
      !event.stream.empty() && header.ParseFromString(std::string(event.stream))) {
    v1::FolderIndex::Stream& stream = (*index.mutable_streams())[header.stream_id()];
    stream.set_attempt_id(header.attempt_id());
    stream.set_started_unix_seconds(header.started_unix_seconds());
  }
  if (event.stream_id != 0) index.set_last_stream_id(event.stream_id);
  if (event.data_sequence != 0 || event.urgent_sequence != 0) {
    v1::FolderIndex::Stream& stream = (*index.mutable_streams())[index.last_stream_id()];
    stream.set_data_sequence(std::max(stream.data_sequence(), event.data_sequence));
    stream.set_urgent_sequence(std::max(stream.urgent_sequence(), event.urgent_sequence));
  }
  if (event.has_session_log) index.set_primed(true);
  for (const EventValue& value : event.values) {
    // The daemon's own tags do not count toward the run's limit.
    if (!value.tag.starts_with(kReservedTagPrefix))
      index.mutable_tag_kinds()->insert({StableHash(value.tag), KindOf(value)});
  }
}

}  // namespace

absl::StatusOr<v1::FolderIndex> RecoverIndex(Directory& directory,
                                             const std::optional<SuspectTail>& suspect) {
  v1::FolderIndex index = LoadIndex(directory);
  SUMMARYD_ASSIGN_OR_RETURN(const std::vector<std::string> names, directory.List());
  bool found_more = false;
  for (const std::string& name : names) {
    if (!IsOurEventFile(name) || name < index.file()) continue;
    const auto file = directory.Open(name, Directory::Mode::kRead);
    // We write regular files only: anything else under such a name holds nothing of ours.
    if (absl::IsFailedPrecondition(file.status()) || absl::IsUnknown(file.status())) continue;
    if (absl::IsPermissionDenied(file.status()))
      continue;  // A colleague's file holds none of our streams.
    SUMMARYD_RETURN_IF_ERROR(file.status());
    SUMMARYD_ASSIGN_OR_RETURN(const uint64_t size, (*file)->Size());
    const uint64_t begin = name == index.file() ? index.offset_bytes() : 0;
    if (name == index.file() && size == begin) continue;
    const bool is_suspect = suspect && suspect->file == name;
    FrameScanner scanner(begin, FrameScanner::AtDamage::kStop);
    SUMMARYD_RETURN_IF_ERROR(scanner.ScanFile(
        [&](uint64_t offset, size_t bytes) { return (*file)->Read(offset, bytes); },
        is_suspect ? suspect->synced_bytes : size,
        EventsOfFrames([&](const Event& event, uint64_t, uint64_t) { AddToIndex(event, index); })));
    const uint64_t end = scanner.offset();
    if (end > begin && !is_suspect) {
      SUMMARYD_RETURN_IF_ERROR((*file)->Sync());
      found_more = true;
    }
    index.set_file(name);
    index.set_offset_bytes(end);
    index.clear_closed_by_attempt();
  }
  if (found_more) SUMMARYD_RETURN_IF_ERROR(directory.Sync());
  return index;
}

absl::StatusOr<size_t> SaveIndex(Directory& directory, const v1::FolderIndex& index) {
  std::string bytes;
  AppendFrame(index, bytes);
  SUMMARYD_RETURN_IF_ERROR(directory.Replace(kIndexName, bytes));
  return bytes.size();
}

}  // namespace summaryd
