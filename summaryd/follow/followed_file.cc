#include "summaryd/follow/followed_file.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/checksum.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/framing.h"
#include "summaryd/follow/attach_state.h"

namespace summaryd {
namespace {

// A record's checksum covers its time, so a few bytes tell one file from another.
constexpr size_t kHeadBytes = 256;
constexpr size_t kTailBytes = 8;
constexpr Duration kSaveInterval = std::chrono::seconds(2);

// Writers name their files events.out.tfevents.<time>.<host>... Empty if this one has not.
std::string HostIn(const std::string& path) {
  const std::vector<std::string> words =
      absl::StrSplit(std::filesystem::path(path).filename().string(), '.');
  if (words.size() < 5 || words[2] != "tfevents") return "";
  const auto is_octet = [](const std::string& word) {
    return word.size() <= 3 && word.find_first_not_of("0123456789") == std::string::npos;
  };
  const auto host = words.begin() + 4;
  const bool is_address = words.size() >= 8 && std::all_of(host, host + 4, is_octet);
  return absl::StrJoin(host, host + (is_address ? 4 : 1), ".");
}

Duration Seconds(double seconds) {
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(seconds > 0 ? std::min(seconds, 1e8) : 0));
}

absl::Status OnStrand(Run& run, const std::function<absl::Status()>& work) {
  const auto done = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> result = done->get_future();
  run.strand().Post([done, &work] { done->set_value(work()); });
  return result.get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<FollowedFile>> FollowedFile::Open(Source& source, RunRegistry& runs,
                                                                 const FollowOptions& options,
                                                                 const std::string& path,
                                                                 uint64_t past_bytes) {
  const Location run = LocationOf(runs.context().options.logdir, path);
  SUMMARYD_ASSIGN_OR_RETURN(v1::AttachPosition position,
                            LoadPosition(*runs.context().options.disk, run, path));
  return std::unique_ptr<FollowedFile>(
      new FollowedFile(source, runs, options, path, past_bytes, std::move(position)));
}

FollowedFile::FollowedFile(Source& source, RunRegistry& runs, const FollowOptions& options,
                           std::string path, uint64_t past_bytes, v1::AttachPosition position)
    : source_(&source),
      runs_(&runs),
      options_(options),
      path_(std::move(path)),
      location_(LocationOf(runs.context().options.logdir, path_)),
      past_bytes_(past_bytes),
      position_(std::move(position)),
      judge_(position_),
      scanner_(position_.offset_bytes()) {
  position_.clear_tags();
  if (past_bytes_ == 0) position_.set_current(true);
}

uint64_t FollowedFile::Backlog(const SourceFile& file) const {
  const bool is_read = read_through_ && read_through_->size == file.size;
  return is_read ? 0 : file.size - std::min(file.size, scanner_.offset());
}

absl::Status FollowedFile::Advance(const SourceFile& file, double now_unix_seconds) {
  const bool first_look = std::exchange(is_first_look_, false);
  if (first_look) changed_ = Now() - Seconds(now_unix_seconds - file.modified_unix_seconds);
  // Skip a finished file that has not changed, or a restart would read from each of a thousand
  // runs.
  if (first_look && position_.ended() && file.size == position_.offset_bytes() &&
      Now() > changed_ + options_.alive_for)
    read_through_ = file;
  if (!read_through_ || read_through_->size != file.size ||
      read_through_->modified_unix_seconds != file.modified_unix_seconds) {
    if (read_through_ && read_through_->size != file.size) changed_ = Now();
    SUMMARYD_RETURN_IF_ERROR(file.size < scanner_.offset() ? CheckShorter(file) : ReadPiece(file));
  }
  SUMMARYD_RETURN_IF_ERROR(ReviewLife(file, now_unix_seconds));
  return unsaved_ && Now() > saved_ + kSaveInterval ? Save() : absl::OkStatus();
}

absl::Status FollowedFile::ReadPiece(const SourceFile& file) {
  const uint64_t begin = scanner_.offset();
  const std::string tail = position_.tail();
  // Only what the file held at the first attach is history, so a piece never spans that point.
  const bool in_past = !position_.current() && begin < past_bytes_;
  const uint64_t end = in_past ? std::min(file.size, past_bytes_) : file.size;
  // If the next record is still incomplete, its header is enough to read.
  const size_t size = std::min<uint64_t>(
      end - begin, begin + scanner_.needed() > end ? kFrameHeaderBytes
                                                   : std::max(scanner_.needed(), kChunkBytes));
  SUMMARYD_ASSIGN_OR_RETURN(const std::string overlapping,
                            source_->Read(path_, begin - tail.size(), tail.size() + size));
  if (overlapping.size() < tail.size() + size)
    return absl::OkStatus();  // The file has shrunk, which the next listing handles.
  if (!overlapping.starts_with(tail)) return StartOver();
  const std::string_view bytes = std::string_view(overlapping).substr(tail.size());

  if (begin == 0 && ParseTfRecord(bytes).state == ParsedFrame::State::kCorrupt) {
    SUMMARYD_ASSIGN_OR_RETURN(const bool is_other_kind, IsOtherKindOfFile(*source_, file));
    if (is_other_kind) {
      if (!std::exchange(is_other_kind_, true))
        spdlog::info("{} is no event file, so it is passed over", Quoted(path_));
      read_through_ = file;
      return absl::OkStatus();
    }
  }
  if (begin == 0) NoteFirstEvent(file, bytes);
  if (ParseTfRecord(bytes).state == ParsedFrame::State::kIncomplete) {
    scanner_.Scan(bytes, [](std::string_view, uint64_t, uint64_t) {});
  } else {
    SUMMARYD_RETURN_IF_ERROR(WithSink([&](StreamSink& sink) { return Take(sink, bytes); }));
  }
  if (const size_t taken = scanner_.offset() - begin; taken > 0) {
    if (begin < kHeadBytes)
      position_.mutable_head()->append(
          bytes.substr(0, std::min<size_t>(taken, kHeadBytes - begin)));
    const size_t kept = std::min(taken, kTailBytes);
    position_.set_tail(std::string(bytes.substr(taken - kept, kept)));
    position_.set_offset_bytes(scanner_.offset());
    position_.set_ended(false);
    unsaved_ = true;
  }
  const bool at_end = begin + size == end || scanner_.offset() + scanner_.needed() > end;
  if (at_end && in_past) past_bytes_ = std::min(past_bytes_, scanner_.offset());
  if (at_end && end == file.size) {
    read_through_ = file;
    if (scanner_.stuck()) Warn(scanner_.offset(), "a checksum is wrong");
  }
  return absl::OkStatus();
}

void FollowedFile::NoteFirstEvent(const SourceFile& file, std::string_view bytes) {
  Event first;
  ParseEvent(ParseTfRecord(bytes).payload, first);
  const double began = first.wall_time_unix_seconds;
  position_.set_first_unix_seconds(began > 0 ? std::min(began, UnixSeconds()) : 0);
  // An old run that was copied in or renamed is history too.
  if (began > 0 && past_bytes_ == 0 && position_.generation() == 0 &&
      Seconds(options_.attached_unix_seconds - began) > options_.alive_for) {
    is_latecomer_ = true;
    past_bytes_ = file.size;
    position_.set_current(false);
  }
}

absl::Status FollowedFile::Take(StreamSink& sink, std::string_view bytes) {
  if (!options_.lookout) sink.Begin(v1::LANE_DATA, 0).IgnoreError();  // Commit() repeats the error.
  std::vector<v1::Record> facts;
  std::vector<v1::Record> values;
  const auto on_damage = [&](uint64_t offset, std::string_view what) { Warn(offset, what); };
  const auto on_event = [&](const Event& event, uint64_t begin, uint64_t end) {
    values.clear();
    judge_.Observe(event, begin, facts, sink.judges_values() ? &values : nullptr);
    position_.set_last_unix_seconds(event.wall_time_unix_seconds);
    if (event.has_summary) position_.set_step(event.step);
    if (options_.lookout) return;
    const bool copy =
        options_.mirror && !event.is_version && event.fact.empty() && event.stream.empty();
    sink.AddForeign(copy ? event.stock : "", end, position_.step(), values);
  };
  scanner_.Scan(bytes, EventsOfFrames(on_event, on_damage), on_damage);
  absl::Status status = options_.lookout ? absl::OkStatus() : sink.Commit();
  status.Update(AddFacts(sink, std::move(facts)));
  return status;
}

absl::Status FollowedFile::AddFacts(StreamSink& sink, std::vector<v1::Record> facts) const {
  if (facts.empty()) return absl::OkStatus();
  if (options_.lookout) {
    for (const v1::Record& fact : facts) run_->alerts().Judge(sink.header(), fact);
    run_->alerts().Commit().IgnoreError();
    return absl::OkStatus();
  }
  sink.Begin(v1::LANE_URGENT, 0).IgnoreError();  // Commit() repeats the error.
  for (v1::Record& fact : facts) sink.Add(fact).IgnoreError();
  return sink.Commit();
}

absl::Status FollowedFile::CheckShorter(const SourceFile& file) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::string head,
                            source_->Read(path_, 0, position_.head().size()));
  if (!position_.head().starts_with(head)) return StartOver();
  read_through_ = file;
  return absl::OkStatus();
}

absl::Status FollowedFile::StartOver() {
  spdlog::warn("{} was replaced by another file, which is read from its start", Quoted(path_));
  SUMMARYD_RETURN_IF_ERROR(End());
  const uint32_t generation = position_.generation() + 1;
  position_.Clear();
  position_.set_generation(generation);
  position_.set_current(true);
  judge_ = FileJudge(position_);
  scanner_ = FrameScanner();
  read_through_.reset();
  changed_ = Now();
  return absl::OkStatus();
}

absl::Status FollowedFile::ReviewLife(const SourceFile& file, double now_unix_seconds) {
  if (!position_.current() && (scanner_.offset() >= past_bytes_ || Backlog(file) == 0)) {
    // A copied file has a new modification time but old events, so both times must be recent.
    const bool has_grown = Backlog(file) > 0 || scanner_.offset() > past_bytes_;
    if (!has_grown)
      changed_ =
          std::min(changed_, Now() - Seconds(now_unix_seconds - position_.last_unix_seconds()));
    const bool is_news = has_grown || (is_latecomer_ && position_.last_unix_seconds() >
                                                            options_.attached_unix_seconds);
    if (!is_news && Now() > changed_ + options_.alive_for) SUMMARYD_RETURN_IF_ERROR(End());
    position_.set_current(true);
    SUMMARYD_RETURN_IF_ERROR(Save());
    if (run_) SUMMARYD_RETURN_IF_ERROR(WithSink([](StreamSink&) { return absl::OkStatus(); }));
  }
  if (position_.ended() || position_.offset_bytes() == 0 || Backlog(file) > 0)
    return absl::OkStatus();
  if (Now() > changed_ + IdleLimit()) return End();
  // After a restart or a lost link, its incidents still need their job.
  return run_ ? absl::OkStatus() : WithSink([](StreamSink&) { return absl::OkStatus(); });
}

// A `quiet` rule can fire only while the job counts as alive, so wait longer for it, unless the run
// goes on in another file.
Duration FollowedFile::IdleLimit() const {
  const std::shared_ptr<const Policy> policy = runs_->context().policies.Get("");
  const Rule* quiet = FindRule(policy->config.rules, v1::Incident::REASON_QUIET, RunOf(path_));
  if (quiet == nullptr) return options_.alive_for;
  if (Seconds(outlived_seconds_) > quiet->after / 4) return quiet->after / 2;
  return std::max(options_.alive_for, 2 * quiet->after);
}

absl::Status FollowedFile::Save() {
  if (!run_ || options_.lookout) return absl::OkStatus();
  SUMMARYD_RETURN_IF_ERROR(OnStrand(*run_, [&] {
    SUMMARYD_RETURN_IF_ERROR(run_->alerts().Commit());
    return sink_->Sync();
  }));
  v1::AttachPosition position = position_;
  judge_.Save(position);
  saved_ = Now();
  unsaved_ = false;
  return SavePosition(*runs_->context().options.disk, location_, source_->name(), path_,
                      std::move(position));
}

absl::Status FollowedFile::End() {
  if (position_.ended() || position_.offset_bytes() == 0) return absl::OkStatus();
  SUMMARYD_RETURN_IF_ERROR(WithSink([&](StreamSink& sink) {
    absl::Status status = AddFacts(sink, judge_.End(position_));
    sink.EndValues();
    return status;
  }));
  position_.set_ended(true);
  position_.set_current(true);
  SUMMARYD_RETURN_IF_ERROR(Save());
  Close(/*silent=*/false);
  return absl::OkStatus();
}

void FollowedFile::Lose() {
  Save().IgnoreError();  // The sink has reported it, and the next piece fails too.
  Close(/*silent=*/position_.current());
}

absl::Status FollowedFile::WithSink(const std::function<absl::Status(StreamSink&)>& work) {
  if (!run_) {
    SUMMARYD_ASSIGN_OR_RETURN(run_, runs_->RunAt(location_, RunOf(path_)));
  }
  const absl::Status status = OnStrand(*run_, [&] {
    if (!sink_) {
      sink_.emplace(run_, Header());
      sink_->set_last_step(position_.step());
    }
    const auto note_era = [&] {
      position_.current() ? run_->alerts().Release(sink_->header())
                          : run_->alerts().HoldAsHistory(sink_->header());
    };
    note_era();
    absl::Status result = work(*sink_);
    note_era();            // A historic incident may have begun to fire again.
    sink_->TakeNotices();  // Discard the notices, which the log has too.
    return result;
  });
  return status.ok() ? status : absl::FailedPreconditionError(status.message());
}

void FollowedFile::Close(bool silent) {
  if (!run_) return;
  OnStrand(*run_, [&] {
    // Name the host that ssh reaches, which need not be the host that wrote the file.
    if (silent) sink_->set_host(RepairUtf8(source_->host(), 255));
    sink_->Close(silent);
    sink_.reset();
    return absl::OkStatus();
  }).IgnoreError();
  run_.reset();
}

// A restarted job starts a new file, so each file is an attempt of its own.
v1::StreamHeader FollowedFile::Header() const {
  const uint64_t id = StableHash(absl::StrCat(path_, "\n", position_.generation())) | 1U;
  v1::StreamHeader header;
  header.set_stream_id(id);
  header.set_job_id(id);
  header.set_attempt_id(id);
  header.set_started_unix_seconds(position_.first_unix_seconds());
  header.set_run(RunOf(path_));
  std::string host = HostIn(path_);
  if (host.empty()) host = source_->host().empty() ? HostName() : source_->host();
  header.set_host(RepairUtf8(host, 255));
  return header;
}

void FollowedFile::Warn(uint64_t offset, std::string_view what) {
  // One line a piece is enough for a file that is damaged throughout.
  if (warned_at_ && offset < *warned_at_ + kChunkBytes) return;
  warned_at_ = offset;
  spdlog::warn("{} is corrupt at offset {}: {}; going on at the next whole record", Quoted(path_),
               offset, what);
}

}  // namespace summaryd
