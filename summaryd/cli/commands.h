// The subcommands. Each returns the process's exit status: 0, 1 if its work is unfinished, or 2 for
// an error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"

namespace summaryd::cli {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7006";

// What `serve` and `attach` share.
struct DaemonFlags {
  std::string logdir;
  std::string config;
  std::string webhook;
  std::string lost_after;
  bool tensorboard = false;
  std::string program;  // argv[0]
};

struct ServeFlags {
  DaemonFlags daemon;
  std::string listen = kDefaultAddress;
  std::string keys;
  std::string metrics;
  bool tls = false;
  bool insecure = false;
  bool insecure_metrics = false;
};
int Serve(const ServeFlags& flags);

struct AttachFlags {
  DaemonFlags daemon;
  std::string source;
  std::string ssh = "ssh";
  std::string alive_for = "10m";
};
int AttachTo(const AttachFlags& flags);

// 1 means that a value is not finite.
int Check(const std::string& source, const std::string& ssh, bool json);

struct TokenFlags {
  std::string keys;
  std::string address;
  std::string output;
  std::string name;
  std::string prefix;
  bool admin = false;
  bool read = false;
  std::string cert;
  std::string key;
  std::string ca;
  bool list = false;
  std::string revoke;
};
int ManageTokens(const TokenFlags& flags);

// What is unset is left to the watch's default.
struct RunFlags {
  std::vector<std::string> command;
  bool watch = false;
  bool ops = false;
  bool skip_spikes = false;
  bool no_replay = false;
  std::optional<std::string> on_nonfinite;
  std::optional<int> layers_every;
  std::optional<int> log_every;
  std::optional<double> evidence_mb;
};
// Ends this process as the command ends. Returns only if the command could not be started.
int RunCommand(const RunFlags& flags);

// An empty filter matches all.
struct AlertsFlags {
  std::string logdir;
  std::string address;
  std::vector<std::string> runs;
  std::vector<std::string> tensors;
  std::vector<std::string> reasons;
  std::vector<std::string> states;
  std::string severity;
  std::string since;
  bool json = false;
  bool follow = false;
  bool all = false;
};
int Alerts(const AlertsFlags& flags);
// With no `id`, explains the latest critical or warning incident.
int Explain(const std::string& id, const std::string& logdir, const std::string& address);

struct TensorBoardFlags {
  std::string logdir;
  std::string address;
  std::vector<std::string> others;  // The folder may come first; the rest are TensorBoard's.
  std::string program;              // argv[0]
};
// Returns only if TensorBoard ends or cannot start.
int ShowTensorBoard(TensorBoardFlags flags);

struct SilenceFlags {
  std::string logdir;
  std::string address;
  std::string duration;
  std::vector<std::string> runs;
  std::vector<std::string> tensors;
  std::vector<std::string> reasons;
  std::vector<std::string> rules;
  std::string incident;
  std::string comment;
  std::string remove;
};
int Silence(const SilenceFlags& flags);

int ConfigCheck(const std::string& path);
// With no `receivers`, tests all.
int ConfigTest(const std::string& path, const std::vector<std::string>& receivers);

// `address` is empty unless the user chose one.
int Status(const std::string& address, bool json);
int Sync(const std::string& address, bool use_environment);

// The hidden command that a Writer starts for its job.
int Helper(const std::string& job_path);
// The hidden command that the Numerics tab starts.
int View(const std::string& logdir);

// Prints the error as one line.
inline int Fail(const absl::Status& status) {
  Tell(MessageOf(status));
  return 2;
}

}  // namespace summaryd::cli
