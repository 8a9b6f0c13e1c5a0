#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"
#include "summaryd/server/viewer_port.h"

namespace summaryd::cli {

// The `tensorboard` beside `program`, as in one virtual environment, or else the one on PATH.
absl::StatusOr<std::string> FindTensorBoard(const std::string& program);

// Stock TensorBoard as a child process that reads from us. It ends with this object or with this
// process. Its URL is printed once it serves, and its last words if it fails.
class TensorBoard {
 public:
  struct Options {
    std::string program;
    Reads reads;
    std::string logdir;  // For the plugins that need files. It may be empty.
    std::vector<std::string> flags;
    std::function<void(const std::string&)> on_url = [](const std::string&) {
    };  // On another thread.
  };

  // Call from the main thread: the child is tied to the life of the thread that starts it.
  static absl::StatusOr<std::unique_ptr<TensorBoard>> Start(Options options);
  ~TensorBoard();

  // Until the child has ended.
  void Wait() { watcher_.join(); }

 private:
  TensorBoard(Options options, std::unique_ptr<ViewerPort> port, pid_t pid, Fd output);
  void Watch(const Fd& output) const;
  void ReadAhead() const;

  Options options_;
  std::unique_ptr<ViewerPort> port_;
  pid_t pid_;
  std::atomic<bool> stopping_ = false;
  std::thread watcher_;
  std::thread reader_;
};

}  // namespace summaryd::cli
