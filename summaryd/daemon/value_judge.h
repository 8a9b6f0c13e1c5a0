#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/findings/tracker.h"
#include "runtime/wire/encode.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Makes the findings that a Writer would have made, for a stream that has no Writer: a client of
// Write, or an event file that `attach` follows. Not thread-safe.
class ValueJudge {
 public:
  using SavedTags = google::protobuf::RepeatedPtrField<v1::AttachPosition::Tag>;

  // Takes up where Save() left off.
  explicit ValueJudge(const SavedTags& saved = {});
  SavedTags Save() const;

  // Whether the tag's tensors are checked. A file names the plugin only at a tag's first value.
  bool ChecksTensorsOf(std::string_view tag, std::optional<std::string_view> plugin);

  // Returns a finding with no sequence number, if the value is worth one.
  std::optional<v1::Record> Observe(const Point& point, const Reading& reading);

  // For the normal end of the stream: the findings of the tags that have recovered.
  std::vector<v1::Record> Recoveries(int64_t step, double unix_seconds);

  size_t tag_count() const { return tags_.size(); }

 private:
  struct Tag {
    TagHealth health;
    bool unchecked = false;
    std::string name;  // Set once it has been bad.
  };

  Tag& TagNamed(std::string_view name);

  absl::flat_hash_map<uint64_t, Tag> tags_;  // By the hash of the name.
};

}  // namespace summaryd
