#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "summaryd/daemon/run.h"
#include "summaryd/daemon/stream_rules.h"

namespace summaryd {

// Takes one stream's records to its folder and to the run's incidents, a batch at a time: Begin(),
// any number of Add() and Refuse(), then Commit(). Use only on the run's strand.
//
// Findings are judged even while the folder cannot be written; Commit() then fails, and the batch
// must be sent again.
class StreamSink {
 public:
  StreamSink(std::shared_ptr<Run> run, v1::StreamHeader header, bool ends_when_idle = false);
  // Its parts point to each other.
  StreamSink(const StreamSink&) = delete;
  StreamSink& operator=(const StreamSink&) = delete;

  // `writer_ended_unix_seconds` is 0 while the writer lives. Fails if the folder cannot be written,
  // or has failed since the last batch, which may have lost what was unsynced.
  absl::Status Begin(v1::Lane lane, double writer_ended_unix_seconds);

  // Whether the batch's lane is already stored up to `sequence`. Never so for 0.
  bool Has(uint64_t sequence) const { return sequence != 0 && sequence <= stored_; }

  // Stores a record that passed ParseRecord(), unless Has() it. An error is why it was refused.
  absl::Status Add(v1::Record& record);
  // The fast path of Add(). Returns false, with nothing done, for any unusual case.
  bool TryAdd(const PlainScalar& scalar);
  // For an event of another writer's file, of the data lane. Its bytes are stored as they are, if
  // there are any. `values` are its own, each with a sequence number, if judges_values().
  void AddForeign(std::string_view event, uint64_t sequence, int64_t step,
                  std::span<const v1::Record> values);
  bool judges_values() const { return rules_.is_needed(); }
  // Counts a refused record and, if it has a position, stores a gap in its place.
  void Refuse(uint64_t sequence, const absl::Status& why);

  absl::Status Commit();
  // No more data follows: settles the incidents about its values.
  void EndValues();
  absl::Status Sync();
  // Syncs and lets go of the folder.
  absl::Status LeaveFolder();
  // The last call. With `silent`, a stream that has not exited counts as lost unless it returns.
  void Close(bool silent);

  void Notify(const std::string& key, const std::string& text);
  std::vector<v1::Notice> TakeNotices();
  std::optional<v1::RuleHints> TakeHints() { return rules_.TakeHints(); }

  void set_last_step(int64_t step) { last_step_ = step; }
  void set_host(const std::string& host) { header_.set_host(host); }

  Run& run() const { return *run_; }
  const v1::StreamHeader& header() const { return header_; }
  // How far each lane is written, counting only the records that this sink was given.
  const v1::Positions& written() const { return written_; }
  const v1::Positions& synced() const { return synced_; }
  // How far the urgent lane is judged, whether or not it could be written.
  uint64_t judged() const { return judged_; }

 private:
  absl::Status Place(bool late, std::optional<uint64_t> first_tag = {});
  // An error is why the record was refused. Trouble with the disk goes to batch_status_.
  absl::Status Store(v1::Record& record, const Annotation* annotation);
  // Tells the trainer of an incident's news, and puts it in `annotation` for TensorBoard.
  void Tell(const v1::Incident& news, std::optional<Annotation>& annotation);
  void Judge(const v1::Record& fact, std::optional<Annotation>& annotation);
  // Tells that the run has finished, once both the exit and the last value are in.
  void FinishIfDone();
  void NoteGap(v1::Record& record);
  absl::Status Report(absl::Status status);

  std::shared_ptr<Run> run_;
  v1::StreamHeader header_;
  Placement placement_;
  v1::Positions written_;
  v1::Positions synced_;
  std::vector<v1::Notice> notices_;
  struct Line {
    size_t index;  // In notices_.
    Severity severity;
  };
  std::map<std::string, Line> alert_lines_;  // By the incident's id.
  uint64_t notices_left_out_ = 0;
  int64_t last_step_ = 0;
  uint64_t judged_ = 0;
  StreamRules rules_{run_->alerts(), header_};
  std::optional<v1::Record> normal_exit_;
  bool values_ended_ = false;

  // The state of the current batch.
  v1::Lane lane_ = v1::LANE_DATA;
  absl::Status batch_status_;
  bool superseded_ = false;  // New data must go to a late folder.
  uint64_t stored_ = 0;
  uint64_t highest_ = 0;
  StatusBoard::Change counts_;
};

}  // namespace summaryd
