#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "runtime/base/clock.h"
#include "runtime/base/mutex.h"

namespace summaryd {

using Task = std::function<void()>;

// Lowers the priority of the calling thread for good.
void GiveWayToOtherThreads();

// A pool of threads for work that may block, which gRPC's own threads must not. Thread-safe.
class Executor {
 public:
  explicit Executor(int threads);
  ~Executor() { Stop(); }

  // Tasks start in the order in which they fall due.
  void Post(Task task, Duration delay = {});

  // Waits for the running tasks and drops the rest, as it does all that are posted later.
  void Stop();

 private:
  void Work();

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::multimap<Instant, Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

// Runs tasks one at a time, in order, so that what they share needs no lock. After each it goes to
// the back of the executor's queue, so a busy strand cannot starve the others. Thread-safe.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(Executor& executor) : executor_(&executor) {}

  void Post(Task task);
  void PostAfter(Duration delay, Task task);

  // Drops the waiting tasks. Call it after the executor has stopped.
  void Clear();

 private:
  void RunOne();

  Executor* executor_;
  Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool scheduled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace summaryd
