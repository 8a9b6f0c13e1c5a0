#include "summaryd/daemon/requests.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <protozero/pbf_reader.hpp>

#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/daemon/record_checks.h"

namespace summaryd {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;

constexpr int kRecordsField = v1::ShipRequest::kRecordsFieldNumber;
static_assert(kRecordsField == v1::WriteRequest::kRecordsFieldNumber);
constexpr size_t kMaxEnvelopeBytes = 64 * kKiB;

std::string_view ViewOf(protozero::data_view view) { return {view.data(), view.size()}; }

bool IsBytes(const pbf_reader& reader, int field) {
  return std::cmp_equal(reader.tag(), field) &&
         reader.wire_type() == pbf_wire_type::length_delimited;
}

// The request's fields other than its records.
absl::StatusOr<std::string> EnvelopeOf(std::string_view bytes) {
  std::string envelope;
  size_t records = 0;
  try {
    pbf_reader reader(bytes.data(), bytes.size());
    for (const char* begin = bytes.data(); reader.next(); begin = reader.data().data()) {
      const bool is_record = IsBytes(reader, kRecordsField);
      const bool is_piece = IsBytes(reader, v1::ShipRequest::kPieceFieldNumber);
      reader.skip();
      if (!is_record && !is_piece) envelope.append(begin, reader.data().data());
      if (is_record && ++records > kMaxRecordsPerRequest) {
        return Invalid("the request is over the limit of %d records", kMaxRecordsPerRequest);
      }
      if (envelope.size() > kMaxEnvelopeBytes) {
        return Invalid("the request's run name or header is over the limit of %d bytes",
                       kMaxEnvelopeBytes);
      }
    }
  } catch (const protozero::exception&) {
    return Invalid("the request is not a protocol buffer");
  }
  return envelope;
}

// Why the generated parser would not take a record.
absl::Status Diagnose(std::string_view bytes, v1::Record& record) {
  record.Clear();
  absl::Status status;
  try {
    for (pbf_reader reader(bytes.data(), bytes.size()); reader.next();) {
      if (reader.tag() == v1::Record::kSequenceFieldNumber &&
          reader.wire_type() == pbf_wire_type::varint) {
        record.set_sequence(reader.get_uint64());
      } else if (IsBytes(reader, v1::Record::kTagFieldNumber)) {
        status.Update(CheckTag(ViewOf(reader.get_view())));
      } else if (IsBytes(reader, v1::Record::kTextFieldNumber)) {
        if (!IsUtf8(ViewOf(reader.get_view()))) status.Update(Invalid("the text is not UTF-8"));
      } else {
        reader.skip();
      }
    }
  } catch (const protozero::exception&) {
    status.Update(Invalid("the record is cut short or garbled"));
  }
  status.Update(Invalid("the record is not a valid summaryd.v1.Record"));
  return status;
}

}  // namespace

bool RecordCursor::Next(std::string_view& record) {
  for (pbf_reader reader(rest_.data(), rest_.size()); reader.next(); reader.skip()) {
    if (!IsBytes(reader, kRecordsField)) continue;
    record = ViewOf(reader.get_view());
    rest_ = ViewOf(reader.data());
    return true;
  }
  return false;
}

std::string_view PieceOf(std::string_view request) {
  pbf_reader reader(request.data(), request.size());
  // A piece has no records, so the search can end at the first one.
  for (; reader.next() && !IsBytes(reader, kRecordsField); reader.skip()) {
    if (IsBytes(reader, v1::ShipRequest::kPieceFieldNumber)) return ViewOf(reader.get_view());
  }
  return {};
}

absl::StatusOr<v1::ShipRequest> ParseShipRequest(std::string_view bytes) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::string envelope, EnvelopeOf(bytes));
  v1::ShipRequest request;
  if (!request.ParseFromString(envelope) || !v1::Lane_IsValid(request.lane())) {
    return Invalid("the request is not a valid summaryd.v1.ShipRequest");
  }
  return request;
}

absl::StatusOr<v1::WriteRequest> ParseWriteRequest(std::string_view bytes,
                                                   std::string_view run_metadata) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::string envelope, EnvelopeOf(bytes));
  v1::WriteRequest request;
  if (!request.ParseFromString(envelope)) {
    return Invalid("the run name is not UTF-8, or the request is not a summaryd.v1.WriteRequest");
  }
  if (request.run().empty()) request.set_run(PercentDecode(run_metadata));
  return request;
}

absl::StatusOr<RunName> CheckHeader(const v1::StreamHeader& header) {
  if (header.stream_id() == 0) return Invalid("the first request has no header with a stream id");
  if (!std::isfinite(header.started_unix_seconds()))
    return Invalid("the stream's start time is not finite");
  SUMMARYD_RETURN_IF_ERROR(CheckFilenameSuffix(header.filename_suffix()));
  if (!header.subrun().empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(const RunName subrun, RunName::Parse(header.subrun()));
    if (subrun.path() != header.subrun())
      return Invalid("the sub-run's name is not in normal form");
  }
  return RunName::Parse(header.run());
}

bool ParsePlainScalar(std::string_view bytes, PlainScalar& scalar) {
  constexpr auto kKey = [](int field, pbf_wire_type type) {
    return static_cast<char>((field << 3) | static_cast<int>(type));
  };
  const char* at = bytes.data();
  const char* const end = at + bytes.size();
  const auto varint = [&](char key, uint64_t& value) {
    if (at == end || *at != key) return false;
    ++at;
    value = 0;
    for (unsigned shift = 0; at != end && shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(*at++);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return true;
    }
    return false;
  };
  uint64_t tag_bytes = 0;
  uint64_t step = 0;
  if (!varint(kKey(v1::Record::kSequenceFieldNumber, pbf_wire_type::varint), scalar.sequence) ||
      !varint(kKey(v1::Record::kTagFieldNumber, pbf_wire_type::length_delimited), tag_bytes) ||
      std::cmp_greater(tag_bytes, end - at)) {
    return false;
  }
  scalar.tag = {std::exchange(at, at + tag_bytes), tag_bytes};
  if (!varint(kKey(v1::Record::kStepFieldNumber, pbf_wire_type::varint), step) || end - at != 18 ||
      at[0] != kKey(v1::Record::kWallTimeUnixSecondsFieldNumber, pbf_wire_type::fixed64) ||
      at[9] != kKey(v1::Record::kScalarFieldNumber, pbf_wire_type::fixed64)) {
    return false;
  }
  scalar.step = static_cast<int64_t>(step);
  std::memcpy(&scalar.wall_time_unix_seconds, at + 1, sizeof(double));
  std::memcpy(&scalar.value, at + 10, sizeof(double));
  return scalar.sequence != 0 && std::isfinite(scalar.wall_time_unix_seconds);
}

absl::Status ParseRecord(std::string_view bytes, double now_unix_seconds, v1::Record& record) {
  if (!record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return Diagnose(bytes, record);
  if (!record.has_wall_time_unix_seconds()) record.set_wall_time_unix_seconds(now_unix_seconds);
  if (record.has_purge() || record.has_gap() || record.has_exit() || record.has_graph() ||
      record.has_magnitudes())
    return PrepareKind(record, bytes.size());
  SUMMARYD_RETURN_IF_ERROR(CheckTag(record.tag()));
  const absl::Status status = PrepareKind(record, bytes.size());
  return status.ok() ? absl::OkStatus()
                     : Invalid("tag %s: %s", Quoted(record.tag()), status.message());
}

}  // namespace summaryd
