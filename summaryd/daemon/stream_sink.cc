#include "summaryd/daemon/stream_sink.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

constexpr size_t kMaxNotices = 500;  // For one batch.

uint64_t Of(const v1::Positions& positions, v1::Lane lane) {
  return lane == v1::LANE_DATA ? positions.data() : positions.urgent();
}

}  // namespace

StreamSink::StreamSink(std::shared_ptr<Run> run, v1::StreamHeader header, bool ends_when_idle)
    : run_(std::move(run)), header_(std::move(header)) {
  if (const std::string problem = run_->alerts().Connect(header_, ends_when_idle);
      !problem.empty()) {
    Notify("config " + RepairUtf8(header_.config()), "WARNING: " + problem);
  }
  run_->context().board.Count(run_->label(), {.open_streams = 1});
}

absl::Status StreamSink::Begin(v1::Lane lane, double writer_ended_unix_seconds) {
  lane_ = lane;
  stored_ = highest_ = 0;
  counts_ = {};
  rules_.Refresh();
  batch_status_ = placement_.folder ? placement_.folder->Check() : Place(/*late=*/false);
  if (!batch_status_.ok()) {
    placement_ = {};
    return batch_status_;
  }
  stored_ = std::max(Of(placement_.elsewhere, lane),
                     StoredThrough(placement_.folder->index(), header_.stream_id(), lane));
  superseded_ =
      lane == v1::LANE_DATA && writer_ended_unix_seconds > 0 &&
      placement_.role != v1::StreamHeader::FOLDER_ROLE_LATE &&
      HasLaterAttempt(*placement_.folder, header_.attempt_id(), writer_ended_unix_seconds);
  return absl::OkStatus();
}

absl::Status StreamSink::Place(bool late, std::optional<uint64_t> first_tag) {
  SUMMARYD_RETURN_IF_ERROR(run_->folders().Leave(std::exchange(placement_, {})));
  SUMMARYD_ASSIGN_OR_RETURN(placement_, run_->folders().Place(header_, late, first_tag));
  if (placement_.role != v1::StreamHeader::FOLDER_ROLE_HOME) {
    const char* reason =
        first_tag ? "its tags are there" : "another daemon is writing to its folder";
    if (placement_.role == v1::StreamHeader::FOLDER_ROLE_LATE)
      reason = "a later attempt has written to its folder";
    const std::string path = placement_.folder->location().path();
    const std::string text = absl::StrFormat("run %s goes to %s, since %s", Quoted(header_.run()),
                                             Printable(path, 600), reason);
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
  if (lane_ == v1::LANE_URGENT) judged_ = std::max(judged_, record.sequence());
  if (is_fact) Judge(record, annotation);
  if (LastScalars* last = rules_.last_scalars(); last != nullptr && record.has_scalar())
    last->Note(record.tag(), record.step(), record.scalar());
  if (Has(record.sequence())) return absl::OkStatus();
  if (!is_fact && batch_status_.ok())
    rules_.Observe(record, [&](const v1::Incident& news) { Tell(news, annotation); });
  if (record.has_gap()) NoteGap(record);
  absl::Status refusal = Store(record, annotation ? &*annotation : nullptr);
  if (!refusal.ok()) {
    Refuse(record.sequence(), refusal);
  } else if (lane_ == v1::LANE_DATA && !record.has_gap()) {
    ++counts_.written;
  }
  return refusal;
}

void StreamSink::Judge(const v1::Record& fact, std::optional<Annotation>& annotation) {
  for (const v1::Incident* news : run_->alerts().Judge(header_, fact)) {
    Tell(*news, annotation);
    // The alert line of an incident with a tensor does not mention the job's end.
    if (annotation && fact.has_exit() && news->has_first() && !IsStop(news->exit())) {
      const std::string text = absl::StrFormat("incident %s in run %s: then %s", news->id(),
                                               Quoted(news->run()), Describe(news->exit()));
      Notify(text, text);
    }
  }
  if (fact.has_exit() && fact.exit().kind() == v1::Exit::KIND_NORMAL) {
    normal_exit_ = fact;
    FinishIfDone();
  }
}

void StreamSink::AddForeign(std::string_view event, uint64_t sequence, int64_t step,
                            std::span<const v1::Record> values) {
  highest_ = std::max(highest_, sequence);
  last_step_ = step;
  if (Has(sequence) || !batch_status_.ok()) return;
  std::optional<Annotation> annotation;
  for (const v1::Record& value : values)
    rules_.Observe(value, [&](const v1::Incident& news) { Tell(news, annotation); });
  ++counts_.written;
  if (event.empty()) return;
  placement_.folder->AddForeign(event, header_.stream_id(), sequence,
                                annotation ? &*annotation : nullptr);
  stored_ = sequence;
}

bool StreamSink::TryAdd(const PlainScalar& scalar) {
  const auto store = [&] { return placement_.folder->TryAdd(scalar, header_.stream_id()); };
  if (lane_ != v1::LANE_DATA || superseded_ || !placement_.tags_beside.empty() ||
      !batch_status_.ok() || Has(scalar.sequence) ||
      !(rules_.is_needed() ? rules_.TryObserve(scalar, store) : store())) {
    return false;
  }
  stored_ = highest_ = scalar.sequence;
  last_step_ = scalar.step;
  if (LastScalars* last = rules_.last_scalars()) last->Note(scalar.tag, scalar.step, scalar.value);
  ++counts_.written;
  return true;
}

void StreamSink::Tell(const v1::Incident& news, std::optional<Annotation>& annotation) {
  if (news.severity() < v1::Incident::SEVERITY_WARNING) return;
  // If the same batch has the cause of a symptom, only the line with the cause is shown. If two
  // configs have made the incident, only the graver line is.
  const std::string line = AlertLine(news);
  const auto earlier = alert_lines_.find(news.id());
  if (news.state() == v1::Incident::STATE_RESOLVED) {
    alert_lines_.erase(news.id());
    Notify(line, line);
  } else if (earlier != alert_lines_.end()) {
    if (news.severity() < earlier->second.severity) return;
    earlier->second.severity = news.severity();
    notices_[earlier->second.index].set_key(line);
    notices_[earlier->second.index].set_text(line);
  } else {
    const size_t index = notices_.size();
    Notify(line, line);
    if (notices_.size() > index)
      alert_lines_[news.id()] = {.index = index, .severity = news.severity()};
  }
  // Each incident has its own tag, or TensorBoard could sample its text away or overwrite it.
  annotation = {.tag = "summaryd/alerts/" + news.id(), .markdown = AlertMarkdown(news)};
}

void StreamSink::FinishIfDone() {
  if (!values_ended_ || !normal_exit_ || rules_.last_scalars() == nullptr) return;
  run_->alerts().TellOfFinish(header_, *normal_exit_, rules_.last_scalars()->Chosen());
}

void StreamSink::EndValues() {
  values_ended_ = true;
  FinishIfDone();
  if (!rules_.is_needed()) return;
  std::optional<Annotation> unused;
  rules_.Settle([&](const v1::Incident& news) { Tell(news, unused); });
  run_->alerts().Finish(header_);
  run_->alerts().Commit().IgnoreError();
}

absl::Status StreamSink::Store(v1::Record& record, const Annotation* annotation) {
  // Move to the late folder only for new data, so that a backlog which is stored already makes no
  // empty folder.
  if (batch_status_.ok() && std::exchange(superseded_, false)) batch_status_ = Place(/*late=*/true);
  if (batch_status_.ok() && lane_ == v1::LANE_DATA && !placement_.tags_beside.empty() &&
      !record.tag().empty()) {
    const uint64_t tag =
        StableHash(record.has_text() ? record.tag() + "/text_summary" : record.tag());
    if (std::exchange(placement_.tags_beside, {}).contains(tag))
      batch_status_ = Place(/*late=*/false, tag);
  }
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
  if (lane_ == v1::LANE_URGENT) judged_ = std::max(judged_, sequence);
  if (Has(sequence)) return;
  // Log only the first refusal of a batch, so that bad records cannot flood the log.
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
  if (counts_.written > 0) {
    std::optional<Annotation> unused;
    for (const v1::Incident* news :
         run_->alerts().NoteActivity(header_, last_step_, rules_.TakeTags()))
      Tell(*news, unused);
  }
  // Write the journal first, so that it has every finding that the event file has.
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
  if (notices_.size() >= kMaxNotices) {
    ++notices_left_out_;
    return;
  }
  if (std::ranges::find(notices_, key, &v1::Notice::key) != notices_.end()) return;
  v1::Notice& notice = notices_.emplace_back();
  notice.set_key(key);
  notice.set_text(RepairUtf8(text));
}

std::vector<v1::Notice> StreamSink::TakeNotices() {
  alert_lines_.clear();
  std::vector<v1::Notice> notices = std::exchange(notices_, {});
  if (notices_left_out_ > 0) {
    v1::Notice& rest = notices.emplace_back();
    rest.set_key(Hex(RandomId()));
    rest.set_text(absl::StrFormat("run %s has %s; `summaryd alerts` lists them all",
                                  Quoted(header_.run()),
                                  Plural(std::exchange(notices_left_out_, 0), "more alert")));
  }
  for (IncidentDesk* desk : run_->alerts().DesksOf(header_.job_id()))
    std::ranges::move(desk->TakeFollowUps(header_.job_id()), std::back_inserter(notices));
  return notices;
}

absl::Status StreamSink::Report(absl::Status status) {
  if (!status.ok()) run_->NoteStoreFailure(status);
  return status;
}

}  // namespace summaryd
