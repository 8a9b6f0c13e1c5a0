#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "summaryd/daemon/value_judge.h"
#include "summaryd/events/event_reader.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Makes the findings of one event file that its writer did not make. Their sequence numbers derive
// from offsets in the file, so reading a part again opens no second incident. Not thread-safe.
class FileJudge {
 public:
  // Takes up where Save() left off.
  explicit FileJudge(const v1::AttachPosition& position);
  void Save(v1::AttachPosition& position) const;

  // Adds the findings of an event, which starts at `offset`, to `facts`. If `values` is given, it
  // gets those that bounds and spikes apply to.
  void Observe(const Event& event, uint64_t offset, std::vector<v1::Record>& facts,
               std::vector<v1::Record>* values);

  // The facts of a job that has ended at `position`.
  std::vector<v1::Record> End(const v1::AttachPosition& position);

 private:
  ValueJudge values_;
  bool has_findings_;
};

}  // namespace summaryd
