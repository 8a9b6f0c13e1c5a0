#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/clock.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/view/folder_grids.h"
#include "summaryd/view/logdir_journals.h"
#include "summaryd/view/rebuilt_incidents.h"

namespace summaryd {

// Returns a discarded value for text that is no JSON, or is over 16 KiB.
Json ParseQuestion(const std::string& text);

// What the Numerics tab shows of a logdir. It reads the files itself, since TensorBoard samples
// points away, and reads each only as far as it has changed. The answers are no public API.
class LogdirView {
 public:
  // `logdir` is absolute.
  explicit LogdirView(std::string logdir) : logdir_(std::move(logdir)) {}

  // A question that it does not understand gets an object with an `error`.
  Json Answer(const Json& question, Covers covers);

 private:
  // What the start and the end of an event file show.
  struct FileSummary {
    uint64_t size = 0;
    std::optional<int64_t> last_step;
    std::optional<v1::StreamHeader> header;  // If summaryd wrote it.
    bool has_values = false;
  };
  struct Journals {
    uint64_t size = 0;
    std::vector<v1::Incident> incidents;
    std::vector<std::string> problems;
    std::optional<RebuiltIncidents> rebuilt;  // For a copy that lacks the hidden files.
  };

  // Each run with its folders, its steps, and the gist of its incidents.
  Json Overview(Covers covers);
  // Null if there is none.
  Json Incident(const std::string& run, const std::string& id);
  Json HeatMap(const std::string& folder, const std::string& kind, size_t most,
               std::optional<int64_t> around);
  void List();
  const FileSummary& SummaryOf(const SourceFile& file);
  // Returns the first stream header in a folder's files. Empty if summaryd wrote none of them.
  v1::StreamHeader HeaderOf(const std::vector<SourceFile>& files);
  // `run_folders` are the run's folders that have event files of ours. Empty: as at the last call.
  const Journals& JournalsIn(const std::string& folder,
                             const std::vector<std::string>& run_folders = {});

  std::string logdir_;
  std::unique_ptr<Source> source_;
  FilesByFolder files_;
  Instant listed_;
  std::map<std::string, FileSummary> summaries_;
  std::map<std::string, Journals> journals_;
  std::list<std::pair<std::string, FolderGrids>> grids_;  // The latest used first.
};

}  // namespace summaryd
