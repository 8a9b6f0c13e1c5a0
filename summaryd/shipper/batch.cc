#include "summaryd/shipper/batch.h"

#include <array>
#include <protozero/pbf_reader.hpp>
#include <protozero/varint.hpp>

#include "runtime/base/clock.h"
#include "summaryd/events/png.h"

namespace summaryd {
namespace {

// The daemon encodes the pixels of a tiny image itself, which spares each scalar the search.
bool HoldsImage(std::string_view record) {
  if (record.size() < 256) return false;
  try {
    return protozero::pbf_reader(record.data(), record.size()).next(v1::Record::kImageFieldNumber);
  } catch (const protozero::exception&) {
    return false;
  }
}

}  // namespace

void Batch::Add(const spool::Entry& entry) {
  if (entry.kind == spool::Entry::Kind::kRecord && !HoldsImage(entry.record)) {
    AddBytes(entry.sequence, entry.record);
    return;
  }
  v1::Record record;
  if (entry.kind != spool::Entry::Kind::kRecord) {
    record.set_wall_time_unix_seconds(UnixSeconds());
    record.mutable_gap()->set_first_sequence(entry.first_sequence);
    record.mutable_gap()->set_cause(entry.kind == spool::Entry::Kind::kDropped
                                        ? v1::Gap::CAUSE_SPOOL_FULL
                                        : v1::Gap::CAUSE_SPOOL_DAMAGED);
  } else if (!record.ParseFromArray(entry.record.data(), static_cast<int>(entry.record.size())) ||
             !record.image().has_pixels() || !EncodePng(*record.mutable_image()).ok()) {
    AddBytes(entry.sequence, entry.record);  // If it is bad, the daemon refuses it and says why.
    return;
  }
  record.set_sequence(entry.sequence);
  Add(record);
}

// A message's fields may come in any order. The sequence number goes first, where the daemon finds
// it even if it cannot parse the rest.
void Batch::AddBytes(uint64_t sequence, std::string_view record) {
  constexpr char kRecordsKey = (v1::ShipRequest::kRecordsFieldNumber << 3) | 2;
  constexpr char kSequenceKey = v1::Record::kSequenceFieldNumber << 3;
  std::array<char, 2 + (2 * protozero::max_varint_length)> prefix;
  char* out = prefix.data();
  *out++ = kRecordsKey;
  out += protozero::add_varint_to_buffer(out,
                                         1 + protozero::length_of_varint(sequence) + record.size());
  *out++ = kSequenceKey;
  out += protozero::add_varint_to_buffer(out, sequence);
  bytes_.append(prefix.data(), static_cast<size_t>(out - prefix.data())).append(record);
}

std::string Batch::Finish(const v1::ShipRequest& envelope) && {
  envelope.AppendToString(&bytes_);
  return std::move(bytes_);
}

}  // namespace summaryd
