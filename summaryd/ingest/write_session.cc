#include "summaryd/ingest/write_session.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/shipper/counts.h"
#include "runtime/wire/encode.h"
#include "summaryd/ingest/requests.h"

namespace summaryd {
namespace {

constexpr int kMaxListedRefusals = 100;
constexpr size_t kMaxPendingFacts = 10'000;

v1::StreamHeader HeaderFor(const v1::WriteRequest& request) {
  v1::StreamHeader header;
  header.set_run(request.run());
  header.set_explicit_run(true);
  header.set_rank(request.rank());
  header.set_job_id(request.stream_id());
  header.set_attempt_id(request.stream_id());
  // A client with an id is one attempt for good. One with none is for as long as its session lasts.
  header.set_stream_id(request.stream_id() != 0 ? request.stream_id() : RandomId());
  if (request.stream_id() == 0) header.set_started_unix_seconds(UnixSeconds());
  return header;
}

// Of a scalar, histogram or image.
std::optional<Reading> ReadingOf(const v1::Record& record) {
  if (record.has_scalar()) return Reading::Of(record.scalar());
  if (record.has_image()) return Reading{.counts = FromProto(record.image().nonfinite())};
  if (!record.has_histogram()) return std::nullopt;
  const v1::Histogram& histogram = record.histogram();
  return Reading{.counts = FromProto(histogram.nonfinite()),
                 .value = std::max(-histogram.min(), histogram.max())};
}

}  // namespace

void HandleWrite(RunRegistry& runs, const Caller& caller, std::string request,
                 std::string run_metadata, OnWritten done) {
  runs.context().workers.Post([&runs, caller, bytes = std::move(request),
                               run_metadata = std::move(run_metadata),
                               done = std::move(done)]() mutable {
    const absl::StatusOr<v1::WriteRequest> envelope = ParseWriteRequest(bytes, run_metadata);
    v1::StreamHeader header = envelope.ok() ? HeaderFor(*envelope) : v1::StreamHeader();
    const absl::Status allowed = envelope.ok() ? caller.MayWrite(header.run()) : envelope.status();
    const absl::StatusOr<std::shared_ptr<Run>> found = allowed.ok() ? runs.Find(header) : allowed;
    if (!found.ok()) {
      runs.context().board.NoteRefusedCall("refused a Write: " + MessageOf(found.status()));
      done(found.status());
      return;
    }
    (*found)->strand().Post([run = *found, header, envelope = *envelope, bytes = std::move(bytes),
                             done] {
      const std::string key = absl::StrCat("write ", envelope.stream_id(), " ", envelope.rank());
      auto session = std::static_pointer_cast<WriteSession>(run->FindSession(key));
      if (!session) {
        session = std::make_shared<WriteSession>(run, header, key);
        session->Keep();
      }
      done(session->Write(envelope, bytes));
    });
  });
}

WriteSession::WriteSession(std::shared_ptr<Run> run, const v1::StreamHeader& header,
                           std::string key)
    : sink_(std::move(run), header), key_(std::move(key)) {}

void WriteSession::Keep() {
  sink_.run().AddSession(key_, shared_from_this());
  EndWhenIdle();
}

absl::StatusOr<v1::WriteResponse> WriteSession::Write(const v1::WriteRequest& request,
                                                      const std::string& bytes) {
  last_call_ = Now();
  // A folder that failed since the last call is no reason to fail this one.
  if (!sink_.Begin(v1::LANE_DATA, 0).ok()) sink_.Begin(v1::LANE_DATA, 0).IgnoreError();
  v1::WriteResponse response;
  const double now = UnixSeconds();
  RecordCursor records(bytes);
  v1::Record record;
  for (std::string_view record_bytes; records.Next(record_bytes);) {
    absl::Status refusal = ParseRecord(record_bytes, now, record);
    if (request.stream_id() == 0) record.clear_sequence();
    if (refusal.ok() && (record.has_finding() || record.has_gap())) {
      refusal = Invalid("Write takes no findings or gaps; log the values themselves");
    }
    if (refusal.ok()) {
      refusal = Add(record);
    } else {
      sink_.Refuse(record.sequence(), refusal);
    }
    if (refusal.ok()) {
      response.set_stored(response.stored() + 1);
      continue;
    }
    if (response.refusals_size() < kMaxListedRefusals) {
      v1::Refusal& listed = *response.add_refusals();
      listed.set_index(response.stored() + response.refused());
      listed.set_reason(RepairUtf8(MessageOf(refusal)));
    }
    response.set_refused(response.refused() + 1);
  }
  // Journalled first: a retry skips the records that were stored, and would not find these again.
  for (const v1::Record& fact : facts_) sink_.run().alerts().Judge(sink_.header(), fact);
  if (!facts_.empty()) sink_.run().alerts().Commit().IgnoreError();  // CommitFacts() tries again.
  absl::Status status = sink_.Commit();
  status.Update(CommitFacts());
  if (status.ok() && request.sync()) status = sink_.Sync();
  if (auto stop = sink_.run().alerts().StopFor(sink_.header()))
    *response.mutable_stop() = *std::move(stop);
  sink_.TakeNotices();  // They are for a trainer's stderr.
  if (exited_ || sink_.run().context().draining) {
    Close();
  } else {
    SyncLater();
    sink_.run().context().write_sessions.Touch(this, [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->sink_.run().strand().Post([self] { self->Close(); });
    });
  }
  if (status.ok()) return response;
  return absl::IsInvalidArgument(status) ? status : absl::UnavailableError(status.message());
}

absl::Status WriteSession::Add(v1::Record& record) {
  if (record.has_exit()) {
    exited_ = true;
    sink_.EndValues();
    record.set_wall_time_unix_seconds(UnixSeconds());
    AddFact(record);
    return absl::OkStatus();
  }
  if (const std::optional<Reading> reading = ReadingOf(record);
      reading && !sink_.Has(record.sequence())) {
    Observe(record.tag(), record.step(), *reading);
  }
  return sink_.Add(record);
}

void WriteSession::Observe(const std::string& tag, int64_t step, const Reading& reading) {
  const uint64_t hash = StableHash(tag);
  TagHealth& health = tags_[tags_.size() < kMaxTagsPerRun || tags_.contains(hash) ? hash : 0];
  const double now = UnixSeconds();
  if (const std::optional<Finding> finding = tracker_.Observe(health, reading, step, now)) {
    v1::Record fact;
    fact.ParseFromString(
        EncodeFinding({.tag = tag, .step = step, .wall_time_unix_seconds = now}, *finding));
    AddFact(std::move(fact));
  }
}

void WriteSession::AddFact(v1::Record fact) {
  if (facts_.size() >= kMaxPendingFacts && !fact.has_exit()) return;
  // Numbered by the clock, so that a client's later sessions continue its earlier ones.
  fact_sequence_ = std::max(fact_sequence_ + 1, static_cast<uint64_t>(UnixSeconds() * 1e6));
  fact.set_sequence(fact_sequence_);
  facts_.push_back(std::move(fact));
}

absl::Status WriteSession::CommitFacts() {
  if (facts_.empty()) return absl::OkStatus();
  sink_.Begin(v1::LANE_URGENT, 0).IgnoreError();  // Commit() repeats the error.
  for (v1::Record& fact : facts_) sink_.Add(fact).IgnoreError();
  SUMMARYD_RETURN_IF_ERROR(sink_.Commit());
  facts_.clear();
  return absl::OkStatus();
}

void WriteSession::SyncLater() {
  if (std::exchange(sync_scheduled_, true)) return;
  const Run& run = sink_.run();
  run.strand().PostAfter(run.context().options.sync_interval, [self = shared_from_this()] {
    self->sync_scheduled_ = false;
    if (!self->closed_) self->sink_.Sync().IgnoreError();  // The sink reports it.
  });
}

// The pending timer is what keeps the session alive.
void WriteSession::EndWhenIdle() {
  const Run& run = sink_.run();
  const Instant due = last_call_ + run.context().options.write_idle_time;
  if (closed_) return;
  if (Now() < due) {
    // Not all the way at once, or a session that closed early would be kept for as long.
    run.strand().PostAfter(std::min<Duration>(due - Now(), std::chrono::seconds(5)),
                           [self = shared_from_this()] { self->EndWhenIdle(); });
    return;
  }
  v1::Record exit;
  exit.mutable_exit();
  Add(exit).IgnoreError();
  CommitFacts().IgnoreError();
  Close();
}

void WriteSession::Close() {
  if (std::exchange(closed_, true)) return;
  sink_.Close(/*silent=*/false);
  tags_ = {};
  sink_.run().context().write_sessions.Remove(this);
  sink_.run().RemoveSession(key_);
}

}  // namespace summaryd
