#include "summaryd/base/executor.h"

#include <utility>

#include <sys/resource.h>

namespace summaryd {

// On Linux each thread has a niceness of its own.
void GiveWayToOtherThreads() { setpriority(PRIO_PROCESS, 0, 15); }

Executor::Executor(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

void Executor::Post(Task task, Duration delay) {
  const MutexLock lock(mutex_);
  if (stopped_) return;
  tasks_.emplace(Now() + delay, std::move(task));
  changed_.notify_one();
}

void Executor::Stop() {
  std::multimap<Instant, Task> dropped;  // Destroyed without the lock: a task may own anything.
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    dropped.swap(tasks_);
    changed_.notify_all();
  }
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void Executor::Work() {
  while (true) {
    Task task;
    {
      const MutexLock lock(mutex_);
      while (!stopped_ && (tasks_.empty() || tasks_.begin()->first > Now())) {
        const Instant due = tasks_.empty() ? Now() + std::chrono::hours(1) : tasks_.begin()->first;
        changed_.wait_until(mutex_, due);
      }
      if (stopped_) return;
      task = std::move(tasks_.extract(tasks_.begin()).mapped());
      // This thread may have been the only one that was waiting for the next task's time.
      if (!tasks_.empty()) changed_.notify_one();
    }
    task();
  }
}

void Strand::Post(Task task) {
  {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (std::exchange(scheduled_, true)) return;
  }
  executor_->Post([self = shared_from_this()] { self->RunOne(); });
}

void Strand::PostAfter(Duration delay, Task task) {
  executor_->Post([self = shared_from_this(), task = std::move(task)] { self->Post(task); }, delay);
}

void Strand::Clear() {
  std::deque<Task> dropped;
  const MutexLock lock(mutex_);
  dropped.swap(tasks_);
}

void Strand::RunOne() {
  Task task;
  {
    const MutexLock lock(mutex_);
    task = std::move(tasks_.front());
    tasks_.pop_front();
  }
  task();
  task = nullptr;
  {
    const MutexLock lock(mutex_);
    scheduled_ = !tasks_.empty();
    if (!scheduled_) return;
  }
  executor_->Post([self = shared_from_this()] { self->RunOne(); });
}

}  // namespace summaryd
