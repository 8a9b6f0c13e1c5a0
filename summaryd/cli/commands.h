// The subcommands. Each returns the process's exit status: 0, 1 if its work is unfinished, or 2 for
// an error.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"

namespace summaryd::cli {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7006";

struct ServeFlags {
  std::string logdir;
  std::string listen = kDefaultAddress;
  std::string webhook;
  bool tensorboard = false;
  std::string program;  // argv[0]
};
int Serve(const ServeFlags& flags);

int Alerts(const std::string& logdir, bool json);

// `address` is empty unless the user chose one.
int Status(const std::string& address, bool json);
int Sync(const std::string& address);

// What a Writer starts for its job. Not for people.
int Helper(const std::string& job_path);

// Prints the error as one line.
inline int Fail(const absl::Status& status) {
  Tell(MessageOf(status));
  return 2;
}

}  // namespace summaryd::cli
