#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/spool/preemption.h"
#include "runtime/spool/roster.h"
#include "runtime/writer/destination.h"
#include "summaryd/cli/child.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd::cli {

// Tells the daemon whether the command of `summaryd run` failed, was preempted or finished.
class CommandReport {
 public:
  // Make it before the command starts. `program` is the summaryd binary.
  CommandReport(std::vector<std::string> command, std::string program);

  // Reads what the command's processes have left in the roster's folder.
  void ReadRoster(const std::string& folder);
  // Waits for the delivery.
  absl::Status Send(const CommandEnd& end);

 private:
  struct Stream {
    spool::RosterEntry entry;
    v1::StreamHeader header;
    v1::Record end;
    bool has_succeeded = false;  // Its process has exited with status 0.
  };
  // The uncaught exception of a Python process.
  struct Exception {
    uint32_t pid = 0;
    std::filesystem::file_time_type time;
    std::string type;
    std::string message;
    std::string source;
  };

  const Stream* StreamToBlame() const;
  bool IsLaunchersAnswerToFailure(const CommandEnd& end) const;
  const Exception* ExceptionToBlame(const CommandEnd& end) const;
  bool SharesNoticeOf(const Stream& stream, const CommandEnd& end) const;
  uint32_t NoticeBehind(const CommandEnd& end, const Stream* stream) const;
  std::string FailureOf(const CommandEnd& end) const;
  absl::Status SendFinishes(const CommandEnd& end) const;
  absl::Status SendExit(const Stream* stream, const std::string& exit) const;

  std::vector<std::string> command_;
  std::string program_;
  uint64_t oom_kills_at_start_;
  std::vector<Stream> streams_;        // In the order of their ends.
  std::vector<Exception> exceptions_;  // Those of the command's last minute, in order.
};

}  // namespace summaryd::cli
