#include "summaryd/ingest/requests.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <protozero/pbf_reader.hpp>

#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/shipper/png.h"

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
      reader.skip();
      if (!is_record) envelope.append(begin, reader.data().data());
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

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    const auto byte =
        text[0] == '%' && text.size() >= 3 ? ParseUnsigned(text.substr(1, 2), 16) : std::nullopt;
    decoded += byte ? static_cast<char>(*byte) : text[0];
    text.remove_prefix(byte ? 3 : 1);
  }
  return decoded;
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

absl::Status CheckCounts(const v1::Counts& counts) {
  const uint64_t size = counts.size();
  if (counts.nan() > size || counts.pos_inf() > size - counts.nan() ||
      counts.neg_inf() > size - counts.nan() - counts.pos_inf()) {
    return Invalid("the non-finite counts add up to more than their size of %d", size);
  }
  return absl::OkStatus();
}

absl::Status CheckHistogram(const v1::Histogram& histogram) {
  const auto& limits = histogram.bucket_limits();
  const auto& counts = histogram.bucket_counts();
  const auto finite = [](double value) { return std::isfinite(value); };
  if (limits.size() != counts.size()) {
    return Invalid("the histogram has %d bucket limits and %d bucket counts", limits.size(),
                   counts.size());
  }
  const std::array totals = {histogram.min(), histogram.max(), histogram.num(), histogram.sum(),
                             histogram.sum_squares()};
  if (!std::ranges::all_of(totals, finite) || !std::ranges::all_of(limits, finite) ||
      !std::ranges::all_of(counts, finite)) {
    return Invalid(
        "the histogram holds NaN or Inf; bucket the finite values, and count the rest in "
        "`nonfinite`");
  }
  if (!std::ranges::is_sorted(limits))
    return Invalid("the histogram's bucket limits do not ascend");
  if (histogram.min() > histogram.max()) return Invalid("the histogram's min is above its max");
  if (std::ranges::any_of(counts, [](double count) { return count < 0; })) {
    return Invalid("the histogram has a negative bucket count");
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  if (total > histogram.num() * (1 + 1e-9)) {
    return Invalid("the histogram's buckets hold %g values, but its num is %g", total,
                   histogram.num());
  }
  return CheckCounts(histogram.nonfinite());
}

absl::Status PrepareImage(v1::Image& image) {
  if (std::min(image.height(), image.width()) == 0 ||
      std::max(image.height(), image.width()) > INT32_MAX || image.channels() < 1 ||
      image.channels() > 4) {
    return Invalid("the image is %d x %d x %d, and needs a height, a width and 1 to 4 channels",
                   image.height(), image.width(), image.channels());
  }
  SUMMARYD_RETURN_IF_ERROR(CheckCounts(image.nonfinite()));
  if (image.has_pixels()) return EncodePng(image);
  if (!image.png().starts_with("\x89PNG\r\n\x1a\n"))
    return Invalid("the image has neither pixels nor a PNG");
  return absl::OkStatus();
}

absl::Status PrepareKind(v1::Record& record, size_t bytes) {
  // The slack is for a PNG that came out larger than its pixels, and for the other fields.
  if (bytes > kMaxSummaryBytes + (record.image().has_png() ? kMiB : 2 * kMaxTagBytes)) {
    return Invalid("%d bytes are over the summary size limit of %d MiB", bytes,
                   kMaxSummaryBytes / kMiB);
  }
  if (!std::isfinite(record.wall_time_unix_seconds())) {
    return Invalid("the wall time is %f", record.wall_time_unix_seconds());
  }
  if (record.has_histogram()) return CheckHistogram(record.histogram());
  if (record.has_image()) return PrepareImage(*record.mutable_image());
  if (record.has_finding()) return CheckCounts(record.finding().counts());
  if ((record.has_exit() || record.has_gap()) && bytes > 8 * kKiB) {
    return Invalid("an exit's or a gap's texts are over the limit of 8 KiB");
  }
  if (record.kind_case() == v1::Record::KIND_NOT_SET) {
    return Invalid("the record holds no value of a kind that this daemon knows");
  }
  return absl::OkStatus();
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
  return RunName::Parse(header.run());
}

absl::Status ParseRecord(std::string_view bytes, double now_unix_seconds, v1::Record& record) {
  if (!record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return Diagnose(bytes, record);
  if (!record.has_wall_time_unix_seconds()) record.set_wall_time_unix_seconds(now_unix_seconds);
  if (record.has_purge() || record.has_gap() || record.has_exit())
    return PrepareKind(record, bytes.size());
  SUMMARYD_RETURN_IF_ERROR(CheckTag(record.tag()));
  const absl::Status status = PrepareKind(record, bytes.size());
  return status.ok() ? absl::OkStatus()
                     : Invalid("tag %s: %s", Quoted(record.tag()), status.message());
}

}  // namespace summaryd
