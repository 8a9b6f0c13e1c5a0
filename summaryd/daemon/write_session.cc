#include "summaryd/daemon/write_session.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/wire/encode.h"
#include "summaryd/daemon/requests.h"
#include "summaryd/events/event_reader.h"
#include "summaryd/events/framing.h"
#include "summaryd/events/records.h"

namespace summaryd {
namespace {

constexpr int kMaxListedRefusals = 100;
constexpr size_t kMaxPendingFacts = 10'000;

std::string HistoryName(const std::string& key) {
  return ".summaryd-client-" + Hex(StableHash(key));
}

// Empty if there is none, or it is damaged.
v1::WriteHistory LoadHistory(Run& run, const std::string& key) {
  const auto folder = run.context().options.disk->Open(run.location(), Disk::IfMissing::kFail);
  return ParseFramed<v1::WriteHistory>(
      folder.ok() ? (*folder)->ReadFile(HistoryName(key), kMaxMessageBytes).value_or("") : "");
}

v1::StreamHeader HeaderFor(const v1::WriteRequest& request) {
  v1::StreamHeader header;
  header.set_run(request.run());
  header.set_explicit_run(true);
  header.set_rank(request.rank());
  header.set_job_id(request.stream_id());
  header.set_attempt_id(request.stream_id());
  // A client with an id is always the same attempt. A client with none is a new attempt in each
  // session.
  header.set_stream_id(request.stream_id() != 0 ? request.stream_id() : RandomId());
  if (request.stream_id() == 0) header.set_started_unix_seconds(UnixSeconds());
  return header;
}

// Nothing for a kind of record that holds no values to check.
std::optional<Reading> ReadingOfRecord(const v1::Record& record) {
  if (record.has_scalar()) return Reading::Of(record.scalar());
  if (record.has_image()) return Reading{.counts = FromProto(record.image().nonfinite())};
  if (record.has_tensor() && IsCheckedPlugin(record.tensor().plugin()))
    return ReadingOf(record.tensor());
  if (!record.has_histogram()) return std::nullopt;
  const v1::Histogram& histogram = record.histogram();
  return Reading{.counts = FromProto(histogram.nonfinite()),
                 .value = std::max(-histogram.min(), histogram.max())};
}

void CountRecord(const absl::Status& refusal, v1::WriteResponse& response) {
  if (refusal.ok()) {
    response.set_stored(response.stored() + 1);
    return;
  }
  if (response.refusals_size() < kMaxListedRefusals) {
    v1::Refusal& listed = *response.add_refusals();
    listed.set_index(response.stored() + response.refused());
    listed.set_reason(RepairUtf8(MessageOf(refusal)));
  }
  response.set_refused(response.refused() + 1);
}

}  // namespace

namespace {

// Runs on the run's strand.
std::shared_ptr<WriteSession> SessionFor(const std::shared_ptr<Run>& run, v1::StreamHeader header,
                                         uint64_t client_id) {
  const std::string key = absl::StrCat("write ", client_id, " ", header.rank());
  if (auto session = run->FindSession(key)) return std::static_pointer_cast<WriteSession>(session);
  const v1::WriteHistory history = LoadHistory(*run, key);
  if (history.stream_id() != 0) {
    header.set_stream_id(history.stream_id());
    header.set_started_unix_seconds(history.started_unix_seconds());
  }
  auto session = std::make_shared<WriteSession>(run, header, key, history);
  session->Keep();
  return session;
}

}  // namespace

void HandleWrite(RunRegistry& runs, const Caller& caller, std::string request,
                 std::string run_metadata, OnWritten done) {
  const auto refuse = [&runs, done](const absl::Status& status) {
    runs.context().board.NoteRefusedCall("refused a Write: " + MessageOf(status));
    done(status);
  };
  const auto bytes = std::make_shared<const std::string>(std::move(request));
  runs.context().workers.Post(
      [=, &runs, run_metadata = std::move(run_metadata), done = std::move(done)] {
        const absl::StatusOr<v1::WriteRequest> envelope = ParseWriteRequest(*bytes, run_metadata);
        const absl::Status allowed =
            envelope.ok() ? caller.MayWrite(envelope->run()) : envelope.status();
        if (!allowed.ok()) return refuse(allowed);
        runs.PostLookUp(envelope->run(), [=, &runs] {
          v1::StreamHeader header = HeaderFor(*envelope);
          const absl::StatusOr<std::shared_ptr<Run>> run = runs.Find(header);
          if (!run.ok()) return refuse(run.status());
          (*run)->strand().Post([=] {
            done(SessionFor(*run, header, envelope->stream_id())->Write(*envelope, *bytes));
          });
        });
      });
}

WriteSession::WriteSession(std::shared_ptr<Run> run, const v1::StreamHeader& header,
                           std::string key, const v1::WriteHistory& history)
    : sink_(std::move(run), header, /*ends_when_idle=*/true),
      key_(std::move(key)),
      judge_(history.tags()) {}

// A client with no id has no history after its exit, since the next one may be another program.
void WriteSession::SaveHistory() {
  v1::WriteHistory history;
  if (!exited_ || sink_.header().job_id() != 0) {
    history.set_stream_id(sink_.header().stream_id());
    history.set_started_unix_seconds(sink_.header().started_unix_seconds());
    *history.mutable_tags() = judge_.Save();
  }
  saved_tags_ = judge_.tag_count();
  std::string bytes;
  AppendFrame(history, bytes);
  Run& run = sink_.run();
  // A failure costs only the history, and the sink reports what is wrong with the disk.
  const auto folder = run.context().options.disk->Open(run.location(), Disk::IfMissing::kFail);
  if (folder.ok()) (*folder)->Replace(HistoryName(key_), bytes).IgnoreError();
}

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
    CountRecord(refusal, response);
  }
  // Journalled first: a retry skips the records that were stored, and would not find these again.
  for (const v1::Record& fact : facts_) sink_.run().alerts().Judge(sink_.header(), fact);
  if (!facts_.empty()) sink_.run().alerts().Commit().IgnoreError();  // CommitFacts() tries again.
  // The history is saved each second. A finding, or a new tag of a small run, cannot wait for that.
  const bool save_now = request.sync() || ((!facts_.empty() || judge_.tag_count() != saved_tags_) &&
                                           judge_.tag_count() <= 1000);
  absl::Status status = sink_.Commit();
  status.Update(CommitFacts());
  if (status.ok() && save_now) SaveHistory();
  if (status.ok() && request.sync()) status = sink_.Sync();
  if (auto stop = sink_.run().alerts().StopFor(sink_.header()))
    *response.mutable_stop() = *std::move(stop);
  sink_.TakeNotices();  // Discard the notices, which are for a trainer's stderr.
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
    // A job that fails has not recovered, whatever its last values were.
    if (record.exit().kind() == v1::Exit::KIND_NORMAL) {
      for (v1::Record& recovery : judge_.Recoveries(record.step(), UnixSeconds()))
        AddFact(std::move(recovery));
    }
    sink_.EndValues();
    record.set_wall_time_unix_seconds(UnixSeconds());
    AddFact(record);
    return absl::OkStatus();
  }
  if (const std::optional<Reading> reading = ReadingOfRecord(record);
      reading && !sink_.Has(record.sequence())) {
    const Point point = {
        .tag = record.tag(), .step = record.step(), .wall_time_unix_seconds = UnixSeconds()};
    if (std::optional<v1::Record> finding = judge_.Observe(point, *reading))
      AddFact(*std::move(finding));
  }
  return sink_.Add(record);
}

void WriteSession::AddFact(v1::Record fact) {
  // When findings pile up, drop the reminders first. New findings are dropped only if the disk
  // stays full.
  const size_t limit = fact.finding().occurrences() > 1 ? kMaxPendingFacts : 20 * kMaxPendingFacts;
  if (facts_.size() >= limit && !fact.has_exit()) return;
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
    if (!self->closed_ && self->sink_.Sync().ok()) self->SaveHistory();
  });
}

// The pending timer is what keeps the session alive.
void WriteSession::EndWhenIdle() {
  const Run& run = sink_.run();
  const Instant due = last_call_ + run.context().options.write_idle_time;
  if (closed_) return;
  if (Now() < due) {
    // Wait in short steps, because a pending timer keeps a closed session in memory.
    run.strand().PostAfter(std::min<Duration>(due - Now(), std::chrono::seconds(5)),
                           [self = shared_from_this()] { self->EndWhenIdle(); });
    return;
  }
  v1::Record exit;
  exit.mutable_exit()->set_cut_short(true);
  Add(exit).IgnoreError();
  CommitFacts().IgnoreError();
  Close();
}

void WriteSession::Close() {
  if (std::exchange(closed_, true)) return;
  SaveHistory();
  sink_.Close(/*silent=*/false);
  judge_ = ValueJudge();
  sink_.run().context().write_sessions.Remove(this);
  sink_.run().RemoveSession(key_);
}

}  // namespace summaryd
