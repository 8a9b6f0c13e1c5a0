// Takes requests apart without trusting them. Generated parsers refuse a whole message over one
// bad string, so records are split off as bytes first, and parsed one by one.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/names.h"
#include "summaryd/events/event_encoder.h"
#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

// The records of a ShipRequest or a WriteRequest, in order. Borrows the request's bytes.
class RecordCursor {
 public:
  // `request` has passed one of the Parse functions below.
  explicit RecordCursor(std::string_view request) : rest_(request) {}

  // False at the end.
  bool Next(std::string_view& record);

 private:
  std::string_view rest_;
};

// ShipRequest.piece, of a request that has passed ParseShipRequest().
std::string_view PieceOf(std::string_view request);

// Each gives all of a request but its records and its piece.
absl::StatusOr<v1::ShipRequest> ParseShipRequest(std::string_view bytes);
// `run_metadata` is the percent-encoded stand-in for a missing run.
absl::StatusOr<v1::WriteRequest> ParseWriteRequest(std::string_view bytes,
                                                   std::string_view run_metadata);

absl::StatusOr<RunName> CheckHeader(const v1::StreamHeader& header);

// The fast path, for a scalar whose fields are in the order in which our Shipper sends them.
// Returns false for any other record. The tag is not checked.
bool ParsePlainScalar(std::string_view bytes, PlainScalar& scalar);

// Parses a record and makes it fit to store, or says what is wrong with it. Even then, `record`
// has the sequence number if that could be read.
absl::Status ParseRecord(std::string_view bytes, double now_unix_seconds, v1::Record& record);

}  // namespace summaryd
