#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "summaryd/alerts/incident_json.h"

namespace summaryd {

// Magnitudes by name and step, in bounded memory. As the steps grow in number, neighbours are
// merged, except the latest and those that lead up to a value that is not finite.
class Grid {
 public:
  // Returns the row for a name, and adds it if it is new.
  size_t Row(std::string_view name);
  // `value` is as in summaryd.v1.Magnitudes.
  void Put(size_t row, int64_t step, float value);
  bool empty() const { return columns_.empty(); }

  // At most `most` columns, of the whole run or else of the steps `around` one. Rows that have
  // nothing there are left out.
  Json View(size_t most, std::optional<int64_t> around) const;

 private:
  struct Column {
    int64_t first_step;
    std::vector<float> values;
  };
  using Columns = std::map<int64_t, Column>;  // By the last step.

  static void Absorb(Column& into, const Column& other);
  void Compact();

  std::vector<std::string> names_;
  absl::flat_hash_map<std::string, size_t> rows_;
  Columns columns_;
};

}  // namespace summaryd
