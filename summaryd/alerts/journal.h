// Incident journals, as docs/journal-format.md describes them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "summaryd/alerts/incident_index.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

inline constexpr uint32_t kJournalFormatVersion = 1;

// Appends to one daemon's journal in a run's folder. Not thread-safe.
// After an error the file is left alone, and the next Append() starts a new one.
class JournalWriter {
 public:
  // `location` is asked whenever a file is started, since the folder may have been renamed.
  JournalWriter(Disk& disk, std::function<Location()> location)
      : disk_(&disk), location_(std::move(location)) {}

  // On success the entries are on stable storage.
  absl::Status Append(const std::vector<v1::Incident>& changes);

  // Appends what has changed in `index`. After a failure, those changes count as new again.
  absl::Status AppendChanges(IncidentIndex& index);

  // Whether the file was deleted under us. The next Append() then starts a new one.
  bool WasDeleted();

 private:
  Disk* disk_;
  std::function<Location()> location_;
  std::unique_ptr<Directory> directory_;
  std::unique_ptr<File> file_;
  bool file_is_empty_ = true;
};

// Merges any number of journals, read in any order.
class JournalReader {
 public:
  // Reads the journals in one folder. What cannot be read is added to problems().
  // Returns false if the folder or a journal could not be read. Damage does not count.
  bool ReadFolder(Disk& disk, const Location& location);
  // Reads one journal, called `name` in problems().
  void Read(std::string_view bytes, const std::string& name);

  // Each at its latest revision, oldest incident first. Where a daemon's config and a job's own
  // made an incident of the same record, it is listed once, at the higher severity.
  std::vector<v1::Incident> Incidents() const;
  // For a daemon: those of one kind of config, as they were written. They include the ones that
  // have no severity yet.
  std::vector<v1::Incident> IncidentsBy(bool own_config) const;
  const std::vector<std::string>& problems() const { return problems_; }

 private:
  struct Merged {
    v1::Incident incident;                                                  // Without its members.
    std::map<uint64_t, std::pair<uint64_t, v1::Incident::Member>> members;  // With their revisions.
  };

  void Merge(v1::Incident incident);

  std::map<std::pair<std::string, bool>, Merged> incidents_;  // By id and `by_own_config`.
  std::vector<std::string> problems_;
};

bool IsJournal(std::string_view file_name);

// Returns a number that changes whenever a journal in the folder does. It is never 0, so a caller
// that starts from 0 reads the folder at least once.
uint64_t SizeOfJournals(const std::string& folder);

}  // namespace summaryd
