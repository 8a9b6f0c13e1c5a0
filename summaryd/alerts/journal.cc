#include "summaryd/alerts/journal.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>

#include "runtime/base/checksum.h"
#include "runtime/base/clock.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/framing.h"

namespace summaryd {
namespace {

constexpr std::string_view kJournalPrefix = ".summaryd-incidents.";

std::vector<v1::Incident> OldestFirst(std::vector<v1::Incident> incidents) {
  std::ranges::sort(incidents, {}, [](const v1::Incident& incident) {
    return std::pair(incident.opened_unix_seconds(), std::string_view(incident.id()));
  });
  return incidents;
}

void Combine(v1::Incident& incident, v1::Incident own) {
  const auto weight = [](const v1::Incident& one) {
    return std::pair(one.severity(), !one.stop_rule().empty());
  };
  if (weight(own) > weight(incident)) incident.Swap(&own);
  if (incident.stop_rule().empty()) incident.set_stop_rule(own.stop_rule());
  incident.mutable_deliveries()->MergeFrom(own.deliveries());
}

}  // namespace

bool IsJournal(std::string_view file_name) { return file_name.starts_with(kJournalPrefix); }

absl::Status JournalWriter::Append(const std::vector<v1::Incident>& changes) {
  if (!file_) {
    SUMMARYD_ASSIGN_OR_RETURN(directory_, disk_->Open(location_(), Disk::IfMissing::kCreate));
    const std::string name =
        absl::StrFormat("%s%.0f.%s", kJournalPrefix, std::floor(UnixSeconds()), Hex(RandomId()));
    SUMMARYD_ASSIGN_OR_RETURN(file_, directory_->Open(name, Directory::Mode::kCreate));
    file_is_empty_ = true;
  }
  std::string bytes;
  v1::JournalEntry entry;
  if (file_is_empty_) {
    entry.set_format_version(kJournalFormatVersion);
    AppendFrame(entry, bytes);
    entry.Clear();
  }
  for (const v1::Incident& change : changes) {
    *entry.mutable_incident() = change;
    AppendFrame(entry, bytes);
  }
  absl::Status status = file_->Append(bytes);
  if (status.ok()) status = file_->Sync();
  if (status.ok() && directory_) status = std::exchange(directory_, nullptr)->Sync();
  // Reuse a file that is still empty, or a full disk would get a new file with every retry.
  file_is_empty_ = !status.ok() && file_->Size().value_or(1) == 0;
  if (!status.ok() && !file_is_empty_) file_.reset();
  return status;
}

absl::Status JournalWriter::AppendChanges(IncidentIndex& index) {
  if (WasDeleted()) {
    // Someone deleted the run. Write the incidents that still fire to the new journal, and no
    // others.
    index.Repeat([](const v1::Incident& incident) {
      return incident.state() == v1::Incident::STATE_FIRING;
    });
  }
  if (index.changed().empty()) return absl::OkStatus();
  const std::set<const v1::Incident*> changed(index.changed().begin(), index.changed().end());
  const std::vector<v1::Incident> changes = index.TakeChanges();
  absl::Status status = Append(changes);
  if (!status.ok()) {
    index.Repeat([&](const v1::Incident& incident) { return changed.contains(&incident); });
  }
  return status;
}

bool JournalWriter::WasDeleted() {
  if (!file_ || !file_->Deleted()) return false;
  file_.reset();
  return true;
}

bool JournalReader::ReadFolder(Disk& disk, const Location& location) {
  const auto directory = disk.Open(location, Disk::IfMissing::kFail);
  const auto names = directory.ok() ? (*directory)->List() : directory.status();
  if (!names.ok()) {
    if (!absl::IsNotFound(names.status())) problems_.push_back(MessageOf(names.status()));
    return false;
  }
  bool is_read = true;
  for (const std::string& name : *names) {
    if (!IsJournal(name)) continue;
    const absl::StatusOr<std::string> bytes = (*directory)->ReadFile(name, 1024 * kMiB);
    if (bytes.ok()) {
      Read(*bytes, location.Below(name).path());
    } else {
      problems_.push_back(MessageOf(bytes.status()));
      is_read = false;
    }
  }
  return is_read;
}

void JournalReader::Read(std::string_view bytes, const std::string& name) {
  uint64_t damaged_bytes = 0;
  uint64_t damaged_places = 0;
  uint64_t read_through = 0;
  const auto skip_to = [&](uint64_t offset) {
    damaged_places += offset > read_through ? 1 : 0;
    damaged_bytes += offset - read_through;
  };
  uint32_t version = 0;
  const auto on_frame = [&](std::string_view payload, uint64_t begin, uint64_t end) {
    v1::JournalEntry entry;
    if (!entry.ParseFromArray(payload.data(), static_cast<int>(payload.size()))) return;
    skip_to(begin);
    read_through = end;
    version = std::max(version, entry.format_version());
    if (entry.has_incident() && version <= kJournalFormatVersion)
      Merge(std::move(*entry.mutable_incident()));
  };
  FrameScanner()
      .ScanFile(
          [&](uint64_t offset, size_t size) { return std::string(bytes.substr(offset, size)); },
          bytes.size(), on_frame)
      .IgnoreError();
  skip_to(bytes.size());
  if (version > kJournalFormatVersion) {
    problems_.push_back(absl::StrFormat("%s has journal format %d, and this release reads up to %d",
                                        name, version, kJournalFormatVersion));
  } else if (damaged_places > 0) {
    problems_.push_back(absl::StrFormat("%s is torn or corrupt: skipped %s in %s", name,
                                        Plural(damaged_bytes, "byte"),
                                        Plural(damaged_places, "place")));
  }
}

void JournalReader::Merge(v1::Incident incident) {
  if (!std::isfinite(incident.opened_unix_seconds())) incident.clear_opened_unix_seconds();
  Merged& merged = incidents_[{incident.id(), incident.by_own_config()}];
  for (v1::Incident::Member& member : *incident.mutable_members()) {
    auto& [revision, known] = merged.members[member.stream_id()];
    if (incident.revision() < revision) continue;
    revision = incident.revision();
    known = std::move(member);
  }
  incident.clear_members();
  if (incident.revision() >= merged.incident.revision()) merged.incident = std::move(incident);
}

std::vector<v1::Incident> JournalReader::Incidents() const {
  std::vector<v1::Incident> incidents = IncidentsBy(/*own_config=*/false);
  std::map<std::string, size_t> places;
  for (const v1::Incident& incident : incidents) places.emplace(incident.id(), places.size());
  for (v1::Incident& own : IncidentsBy(/*own_config=*/true)) {
    if (const auto twin = places.find(own.id()); twin != places.end()) {
      Combine(incidents[twin->second], std::move(own));
    } else {
      incidents.push_back(std::move(own));
    }
  }
  std::erase_if(incidents, [](const v1::Incident& incident) {
    return incident.severity() == v1::Incident::SEVERITY_UNSPECIFIED;
  });
  return OldestFirst(std::move(incidents));
}

std::vector<v1::Incident> JournalReader::IncidentsBy(bool own_config) const {
  std::vector<v1::Incident> incidents;
  for (const auto& [key, merged] : incidents_) {
    if (key.second != own_config) continue;
    v1::Incident& incident = incidents.emplace_back(merged.incident);
    for (const auto& [stream_id, member] : merged.members) *incident.add_members() = member.second;
  }
  return OldestFirst(std::move(incidents));
}

uint64_t SizeOfJournals(const std::string& folder) {
  uint64_t size = 1;
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    std::error_code ignored;
    if (IsJournal(name))
      size += std::filesystem::file_size(std::filesystem::path(folder) / name, ignored);
  }
  return size;
}

}  // namespace summaryd
