#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "summaryd/access/access.h"
#include "summaryd/base/executor.h"
#include "summaryd/base/idle_list.h"
#include "summaryd/daemon/open_streams.h"
#include "summaryd/daemon/status_board.h"
#include "summaryd/notify/policies.h"
#include "summaryd/store/disk.h"

namespace summaryd {

struct DaemonOptions {
  // An absolute path. It is empty for the embedded daemon. Only its own helper can reach that
  // daemon, so it takes each stream's folder, config and webhook from the stream's header.
  std::string logdir;
  Config config;
  Access access;

  // For `serve`: keep the open streams in the logdir, so that a restart does not forget them.
  bool remember_streams = false;
  // For `sync`: an adopted job whose receiver settings are missing takes this process's variables.
  bool trust_environment = false;
  Disk* disk = &RealDisk();
  ReceiverQueue::Options retries;
  // How long a job's exit waits for a receiver. A served job's messages are safe in the journal,
  // while a helper may be killed along with its job, and so its job waits for every answer.
  Duration receiver_patience = std::chrono::seconds(2);
  // The workers mostly wait for the disk, so they may outnumber the cores.
  int threads = 8;
  // How long written records may stay unsynced.
  Duration sync_interval = std::chrono::seconds(1);
  // How long a stream that broke off may stay away before its host counts as lost.
  Duration lost_after = std::chrono::minutes(2);
  // How long a client of Write may be idle before its job counts as ended.
  Duration write_idle_time = std::chrono::minutes(10);

  bool embedded() const { return logdir.empty(); }
};

// What the parts of a daemon share.
struct DaemonContext {
  explicit DaemonContext(DaemonOptions daemon_options) : options(std::move(daemon_options)) {
    if (!options.embedded()) policies.Set("", options.config);
    if (options.remember_streams) open_streams.emplace(options.logdir);
  }

  const DaemonOptions options;
  StatusBoard board;
  std::optional<OpenStreams> open_streams;
  std::atomic<bool> draining = false;
  // Bounded, since each keeps a folder open.
  IdleList write_sessions{1024};
  Executor workers{options.threads};
  Policies policies{options.retries};
};

}  // namespace summaryd
