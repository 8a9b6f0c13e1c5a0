#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"

namespace summaryd::cli {

// The `tensorboard` beside `program`, as in one virtual environment, or else the one on PATH.
absl::StatusOr<std::string> FindTensorBoard(const std::string& program);

// Stock TensorBoard as a child process, which ends with this object or with this process. It picks
// its own port, from 6006 up, and `on_url` is called from another thread once it serves. If it
// fails, the daemon goes on.
class TensorBoard {
 public:
  using OnUrl = std::function<void(const std::string&)>;

  // Call from the main thread: the child is tied to the life of the thread that starts it.
  static absl::StatusOr<std::unique_ptr<TensorBoard>> Start(const std::string& program,
                                                            const std::string& logdir,
                                                            OnUrl on_url);
  ~TensorBoard();

 private:
  TensorBoard(pid_t pid, Fd output, OnUrl on_url);
  void Watch(const Fd& output) const;

  pid_t pid_;
  OnUrl on_url_;
  std::atomic<bool> stopping_ = false;
  std::thread watcher_;
};

}  // namespace summaryd::cli
