// What `serve` and `attach` do alike: the logdir, the config, signals, TensorBoard and the end.
#pragma once

#include <csignal>
#include <memory>
#include <string>

#include "summaryd/cli/commands.h"
#include "summaryd/cli/tensorboard.h"
#include "summaryd/daemon/run_registry.h"

namespace summaryd::cli {

class Daemon {
 public:
  // Construct it before any thread starts, so that every thread inherits its signal mask. `flags`
  // must outlive it.
  explicit Daemon(const DaemonFlags& flags);

  // Checks the flags, and only then makes `logdir`.
  absl::StatusOr<DaemonOptions> Prepare(const std::string& logdir);
  // Starts TensorBoard if the flags ask for it.
  absl::Status StartTensorBoard(DaemonContext& context, Reads reads);

  // Sleeps, and reloads the config when it is told to. False once it is told to stop.
  bool Wait(RunRegistry& runs, Duration duration);
  // Whether Wait() has such a signal waiting.
  bool IsToldToStop() const;

  // Does not return if a thread is stuck.
  void Stop(RunRegistry& runs);

 private:
  absl::StatusOr<Config> ReadConfig() const;

  const DaemonFlags* flags_;
  sigset_t signals_{};
  std::string tensorboard_program_;
  std::unique_ptr<TensorBoard> tensorboard_;
};

}  // namespace summaryd::cli
