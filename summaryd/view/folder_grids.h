#pragma once

#include <map>
#include <string>
#include <vector>

#include "summaryd/follow/source.h"
#include "summaryd/view/grid.h"

namespace summaryd {

// The heat maps of one folder: of what its watches saw, and of what was logged.
class FolderGrids {
 public:
  // Reads what is new in the folder's files, which are in the order of their names.
  void Update(Source& source, const std::vector<SourceFile>& files);

  // Falls back on the first kind that has anything.
  Json View(const std::string& kind, size_t most, std::optional<int64_t> around) const;

 private:
  struct Place {
    Grid* grid;  // Null for a place that no kind shows.
    size_t row;
  };

  void Observe(const Event& event);
  void Observe(const v1::Record& fact);
  void NoteSkips(int64_t step, double count);

  std::map<std::string, FrameScanner> scanners_;   // By path.
  std::map<std::string, Grid> grids_;              // By kind.
  std::map<uint64_t, std::vector<Place>> places_;  // By watch.
  absl::flat_hash_map<std::string, bool> unchecked_;
  // The first and the last step of each range in which a watch dropped updates.
  std::vector<std::pair<int64_t, int64_t>> skipped_;
  double skip_count_ = 0;
};

}  // namespace summaryd
