// Messages for tests to send.
#pragma once

#include <cstdint>
#include <string>

#include "summaryd/v1/ingest.pb.h"

namespace summaryd {

inline v1::StreamHeader HeaderOf(uint64_t stream_id, uint64_t job_id = 1, uint32_t rank = 0) {
  v1::StreamHeader header;
  header.set_stream_id(stream_id);
  header.set_job_id(job_id);
  header.set_attempt_id(stream_id << 32U);
  header.set_run("run");
  header.set_rank(rank);
  header.set_host("node1");
  return header;
}

inline v1::Record RecordAt(uint64_t sequence, int64_t step) {
  v1::Record record;
  record.set_sequence(sequence);
  record.set_step(step);
  record.set_wall_time_unix_seconds(1000 + static_cast<double>(step));
  return record;
}

// Its sequence number is one more than its step.
inline v1::Record ScalarAt(int64_t step) {
  v1::Record record = RecordAt(step + 1, step);
  record.set_tag("loss");
  record.set_scalar(1);
  return record;
}

inline v1::Record NanFinding(uint64_t sequence, int64_t step, const std::string& tag = "loss") {
  v1::Record record = RecordAt(sequence, step);
  record.set_tag(tag);
  record.mutable_finding()->set_occurrences(1);
  record.mutable_finding()->mutable_counts()->set_nan(1);
  record.mutable_finding()->mutable_counts()->set_size(1);
  return record;
}

inline v1::Record ExitAt(int64_t step, v1::Exit::Kind kind = v1::Exit::KIND_NORMAL) {
  v1::Record record = RecordAt(1'000'000, step);
  record.mutable_exit()->set_kind(kind);
  return record;
}

}  // namespace summaryd
