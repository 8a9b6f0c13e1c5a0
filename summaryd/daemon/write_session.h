#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "summaryd/daemon/run_registry.h"
#include "summaryd/daemon/stream_sink.h"
#include "summaryd/daemon/value_judge.h"

namespace summaryd {

using OnWritten = std::function<void(absl::StatusOr<v1::WriteResponse>)>;

// Handles one unary Write without blocking, and calls `done` from another thread.
void HandleWrite(RunRegistry& runs, const Caller& caller, std::string request,
                 std::string run_metadata, OnWritten done);

// What the daemon remembers between the Write calls of one client. Such clients have no Writer, so
// the session finds their non-finite values for them. Use only on the run's strand.
class WriteSession final : public Session, public std::enable_shared_from_this<WriteSession> {
 public:
  // `history` is what an earlier session of this client saved.
  WriteSession(std::shared_ptr<Run> run, const v1::StreamHeader& header, std::string key,
               const v1::WriteHistory& history);

  // Has the run keep the session until its client goes idle.
  void Keep();

  absl::StatusOr<v1::WriteResponse> Write(const v1::WriteRequest& request,
                                          const std::string& bytes);

 private:
  absl::Status Add(v1::Record& record);
  void SaveHistory();
  void AddFact(v1::Record fact);
  absl::Status CommitFacts();
  void SyncLater();
  void EndWhenIdle();
  void Close();

  void OnAlertProgress(uint64_t /*job_id*/, const std::optional<v1::Notice>& /*notice*/) override {}
  void Drain() override { Close(); }

  StreamSink sink_;
  std::string key_;
  bool closed_ = false;
  bool exited_ = false;
  bool sync_scheduled_ = false;
  Instant last_call_ = Now();

  ValueJudge judge_;
  size_t saved_tags_ = 0;
  std::vector<v1::Record> facts_;  // Not yet stored.
  uint64_t fact_sequence_ = 0;
};

}  // namespace summaryd
