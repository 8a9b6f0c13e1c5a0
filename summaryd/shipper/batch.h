#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/spool/lane_reader.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// Builds a ShipRequest from spool entries. Only images are parsed, to become PNGs.
class Batch {
 public:
  void Add(const spool::Entry& entry);
  void Add(const v1::Record& record) { AddBytes(record.sequence(), record.SerializeAsString()); }

  size_t bytes() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }

  // The request: the records, and the other fields as `envelope` has them.
  std::string Finish(const v1::ShipRequest& envelope) &&;

 private:
  void AddBytes(uint64_t sequence, std::string_view record);

  std::string bytes_;
};

}  // namespace summaryd
