// From a writer's options to where its records go.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/clock.h"
#include "runtime/wire/stream_header.h"

namespace summaryd {

// Empty strings are unset.
struct WriterOptions {
  std::string log_dir;
  std::string comment;  // Ends the default log_dir.
  std::string address;
  std::string run;
  std::optional<int64_t> rank;
  std::optional<int64_t> purge_step;
  std::string filename_suffix;
  std::string program;      // The summaryd binary. Unset: found on PATH.
  std::string subrun = {};  // NOLINT(readability-redundant-member-init): most callers leave it out
};

struct Destination {
  StreamHeader header;                   // Lacks the fields that differ between a writer's streams.
  std::string log_dir;                   // The LocalPath() of what the user gave, or the default.
  Duration exit_wait = Duration::max();  // The longest that close() and the exit may wait.
  bool is_rank = false;
  bool joins_job = false;  // Join the job header.job_id, although this process is no part of it.
  uint64_t spool_cap_bytes = 0;
  std::string program;
};

// `log_dir` with a leading "~" or "file://" resolved. Fails for any other URL.
absl::StatusOr<std::string> LocalPath(const std::string& log_dir);

// Fills in defaults from the environment. Fails on a value that can never work.
absl::StatusOr<Destination> ResolveDestination(const WriterOptions& options);

// `log_dir` relative to `working_dir`, or its last two parts if it lies outside. Both are absolute.
std::string DeriveRunName(const std::string& log_dir, const std::string& working_dir);

}  // namespace summaryd
