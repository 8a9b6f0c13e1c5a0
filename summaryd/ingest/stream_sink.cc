#include "summaryd/ingest/stream_sink.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

constexpr size_t kMaxNotices = 20;

uint64_t Of(const v1::Positions& positions, v1::Lane lane) {
  return lane == v1::LANE_DATA ? positions.data() : positions.urgent();
}

}  // namespace

StreamSink::StreamSink(std::shared_ptr<Run> run, v1::StreamHeader header)
    : run_(std::move(run)), header_(std::move(header)) {
  if (const std::string problem = run_->alerts().Connect(header_); !problem.empty()) {
    Notify("config " + RepairUtf8(header_.config()), "WARNING: " + problem);
  }
  run_->context().board.Count(run_->label(), {.open_streams = 1});
}

absl::Status StreamSink::Begin(v1::Lane lane, double writer_ended_unix_seconds) {
  lane_ = lane;
  stored_ = highest_ = 0;
  counts_ = {};
  if (auto policy = run_->alerts().PolicyOf(header_.job_id()); policy != policy_) {
    monitor_ = run_->alerts().MonitorFor(header_, *policy);
    policy_ = std::move(policy);
  }
  batch_status_ = placement_.folder ? placement_.folder->Check() : Place(/*late=*/false);
  if (!batch_status_.ok()) {
    placement_ = {};
    return batch_status_;
  }
  stored_ = std::max(Of(placement_.elsewhere, lane),
                     StoredThrough(placement_.folder->index(), header_.stream_id(), lane));
  superseded_ =
      lane == v1::LANE_DATA && writer_ended_unix_seconds > 0 &&
      placement_.kind == Placement::Kind::kHome &&
      HasLaterAttempt(*placement_.folder, header_.attempt_id(), writer_ended_unix_seconds);
  return absl::OkStatus();
}

absl::Status StreamSink::Place(bool late) {
  SUMMARYD_RETURN_IF_ERROR(run_->folders().Leave(std::exchange(placement_, {})));
  SUMMARYD_ASSIGN_OR_RETURN(placement_, run_->folders().Place(header_, late));
  if (placement_.kind != Placement::Kind::kHome) {
    const std::string path = placement_.folder->location().path();
    const std::string text = absl::StrFormat(
        "run %s goes to %s, since %s", Quoted(header_.run()), Printable(path, 600),
        placement_.kind == Placement::Kind::kLate ? "a later attempt has written to its folder"
                                                  : "another daemon is writing to its folder");
    spdlog::warn("{}", text);
    Notify("folder " + RepairUtf8(path), "warning: " + text);
  }
  return absl::OkStatus();
}

absl::Status StreamSink::Add(v1::Record& record) {
  const bool is_fact = record.has_finding() || record.has_exit();
  if (!record.has_gap() && is_fact != (lane_ == v1::LANE_URGENT)) {
    absl::Status refusal = Invalid("the record is in the wrong lane for its kind");
    Refuse(record.sequence(), refusal);
    return refusal;
  }
  highest_ = std::max(highest_, record.sequence());
  if (!record.has_gap() && !record.has_magnitudes()) last_step_ = record.step();

  std::optional<Annotation> annotation;
  if (is_fact) annotation = Tell(run_->alerts().Judge(header_, record));
  if (Has(record.sequence())) return absl::OkStatus();
  if (monitor_ && !is_fact && batch_status_.ok()) Monitor(record, annotation);
  if (record.has_gap()) NoteGap(record);
  absl::Status refusal = Store(record, annotation ? &*annotation : nullptr);
  if (!refusal.ok()) {
    Refuse(record.sequence(), refusal);
  } else if (lane_ == v1::LANE_DATA && !record.has_gap()) {
    ++counts_.written;
  }
  return refusal;
}

void StreamSink::Monitor(const v1::Record& record, std::optional<Annotation>& annotation) {
  monitor_->Observe(record, [&](const Breach& breach) {
    if (auto text = Tell(run_->alerts().Judge(header_, breach, record.sequence(),
                                              record.wall_time_unix_seconds()))) {
      annotation = std::move(text);
    }
  });
}

void StreamSink::AddForeign(std::string_view event, uint64_t sequence, int64_t step,
                            std::span<const v1::Record> values) {
  highest_ = std::max(highest_, sequence);
  last_step_ = step;
  if (Has(sequence) || !batch_status_.ok()) return;
  std::optional<Annotation> annotation;
  for (const v1::Record& value : values) Monitor(value, annotation);
  ++counts_.written;
  if (event.empty()) return;
  placement_.folder->AddForeign(event, header_.stream_id(), sequence,
                                annotation ? &*annotation : nullptr);
  stored_ = sequence;
}

bool StreamSink::TryAdd(const PlainScalar& scalar) {
  if (lane_ != v1::LANE_DATA || monitor_ || superseded_ || !batch_status_.ok() ||
      Has(scalar.sequence) || !placement_.folder->TryAdd(scalar, header_.stream_id())) {
    return false;
  }
  stored_ = highest_ = scalar.sequence;
  last_step_ = scalar.step;
  ++counts_.written;
  return true;
}

std::optional<Annotation> StreamSink::Tell(const v1::Incident* news) {
  if (news == nullptr || news->severity() < v1::Incident::SEVERITY_WARNING) return std::nullopt;
  Notify(AlertLine(*news), AlertLine(*news));
  // A tag of its own, or TensorBoard would sample it away or overwrite it with another's.
  return Annotation{.tag = "summaryd/alerts/" + news->id(), .markdown = AlertMarkdown(*news)};
}

void StreamSink::EndValues() {
  if (!monitor_) return;
  monitor_->Settle([&](const Breach& breach) {
    Tell(run_->alerts().Judge(header_, breach, /*sequence=*/0, UnixSeconds()));
  });
  run_->alerts().Finish(header_);
  run_->alerts().Commit().IgnoreError();
}

absl::Status StreamSink::Store(v1::Record& record, const Annotation* annotation) {
  // Only now, so that a backlog which turns out to be stored already makes no empty sub-run.
  if (batch_status_.ok() && std::exchange(superseded_, false)) batch_status_ = Place(/*late=*/true);
  if (!batch_status_.ok()) return absl::OkStatus();
  const Position position = {
      .stream_id = header_.stream_id(), .lane = lane_, .sequence = record.sequence()};
  SUMMARYD_ASSIGN_OR_RETURN(const std::string renamed,
                            placement_.folder->Add(record, position, annotation));
  stored_ = std::max(stored_, record.sequence());
  if (!renamed.empty()) {
    Notify("renamed " + renamed,
           absl::StrFormat(
               "warning: tag %s already holds another kind of summary, so this kind goes to %s",
               Quoted(record.tag()), Quoted(renamed)));
  }
  return absl::OkStatus();
}

void StreamSink::NoteGap(v1::Record& record) {
  // Part of it may have arrived before the spool was damaged.
  v1::Gap& gap = *record.mutable_gap();
  const uint64_t first = gap.first_sequence() == 0 ? record.sequence() : gap.first_sequence();
  gap.set_first_sequence(std::min(std::max(first, stored_ + 1), record.sequence()));
  const uint64_t count = record.sequence() - gap.first_sequence() + 1;
  counts_.dropped += count;
  if (gap.cause() != v1::Gap::CAUSE_SPOOL_DAMAGED || !batch_status_.ok()) return;
  const std::string text = Plural(count, "record") + " lost to a damaged spool";
  run_->context().board.NoteError(run_->label(), text);
  Notify("damaged " + header_.run(),
         absl::StrFormat("warning: run %s: %s", Quoted(header_.run()), text));
}

void StreamSink::Refuse(uint64_t sequence, const absl::Status& why) {
  highest_ = std::max(highest_, sequence);
  if (Has(sequence)) return;
  // The first of a batch speaks for the rest, so that a flood of bad records is none in the log.
  if (counts_.refused++ == 0) {
    run_->context().board.NoteError(run_->label(), "refused a record: " + MessageOf(why));
    Notify(
        "refused record " + header_.run(),
        absl::StrFormat(
            "warning: run %s: the daemon refused a record: %s. `summaryd status` counts any more",
            Quoted(header_.run()), why.message()));
  }
  if (sequence == 0) return;
  v1::Record gap;
  gap.set_sequence(sequence);
  gap.set_wall_time_unix_seconds(UnixSeconds());
  gap.mutable_gap()->set_cause(v1::Gap::CAUSE_REFUSED);
  gap.mutable_gap()->set_detail(Printable(MessageOf(why), 300));
  Store(gap, nullptr).IgnoreError();  // Only a tag can be refused here, and a gap has none.
}

absl::Status StreamSink::Commit() {
  // The journal first: a finding that is in the event file is then never missing from it.
  if (counts_.written > 0) Tell(run_->alerts().Hear(header_, last_step_));
  if (lane_ == v1::LANE_URGENT || run_->alerts().has_changes()) {
    if (const absl::Status journal = run_->alerts().Commit(); !journal.ok() && batch_status_.ok()) {
      Notify("journal " + header_.run(), "warning: the incident journal: " + MessageOf(journal));
    }
  }
  if (batch_status_.ok()) batch_status_ = placement_.folder->Flush();
  SUMMARYD_RETURN_IF_ERROR(Report(batch_status_));
  if (lane_ == v1::LANE_DATA) {
    written_.set_data(std::max(written_.data(), highest_));
  } else {
    written_.set_urgent(std::max(written_.urgent(), highest_));
  }
  run_->context().board.Count(run_->label(), counts_);
  return absl::OkStatus();
}

absl::Status StreamSink::Sync() {
  if (!placement_.folder) return batch_status_;
  SUMMARYD_RETURN_IF_ERROR(Report(placement_.folder->Sync()));
  synced_ = written_;
  return absl::OkStatus();
}

absl::Status StreamSink::LeaveFolder() {
  SUMMARYD_RETURN_IF_ERROR(Sync());
  return Report(run_->folders().Leave(std::exchange(placement_, {})));
}

void StreamSink::Close(bool silent) {
  run_->folders().Leave(std::exchange(placement_, {})).IgnoreError();
  run_->alerts().Disconnect(header_, silent ? std::optional(last_step_) : std::nullopt);
  run_->context().board.Count(run_->label(), {.open_streams = -1});
}

void StreamSink::Notify(const std::string& key, const std::string& text) {
  if (notices_.size() >= kMaxNotices ||
      std::ranges::find(notices_, key, &v1::Notice::key) != notices_.end()) {
    return;
  }
  v1::Notice& notice = notices_.emplace_back();
  notice.set_key(key);
  notice.set_text(RepairUtf8(text));
}

absl::Status StreamSink::Report(absl::Status status) {
  if (!status.ok()) run_->NoteStoreFailure(status);
  return status;
}

}  // namespace summaryd
