#pragma once

#include <cstdint>
#include <string>

namespace summaryd {

// summaryd.v1.StreamHeader, for code that may not link libprotobuf.
struct StreamHeader {
  uint64_t stream_id = 0;
  uint64_t job_id = 0;
  uint64_t attempt_id = 0;
  double started_unix_seconds = 0;
  std::string run;
  bool explicit_run = false;
  uint32_t rank = 0;
  std::string log_dir;
  std::string user;
  std::string host;
  uint32_t pid = 0;
  std::string filename_suffix;
  std::string address;
  std::string webhook;
  double opened_unix_seconds = 0;
  std::string config;
  std::string subrun;
  std::string credentials;
  bool has_ranks = false;
  std::string scheduler_job;
  uint32_t scheduler_restarts = 0;
};

}  // namespace summaryd
