#pragma once

#include <csignal>

#include "runtime/base/mutex.h"

namespace summaryd {

// Guards the state of every writer in the process. One lock, because fork() must hold them all.
// It is never held while waiting for the daemon.
inline Mutex& WritersMutex() {
  static auto* const kMutex = new Mutex();
  return *kMutex;
}

class ABSL_SCOPED_LOCKABLE WritersLock {
 public:
  WritersLock() ABSL_EXCLUSIVE_LOCK_FUNCTION(WritersMutex()) {
    entered = 1;
    WritersMutex().lock();
  }
  ~WritersLock() ABSL_UNLOCK_FUNCTION() {
    WritersMutex().unlock();
    entered = 0;
  }
  WritersLock(const WritersLock&) = delete;
  WritersLock& operator=(const WritersLock&) = delete;

  // Whether this thread is inside a writer already: a signal interrupted it there, and the handler
  // is calling exit(). Taking the lock again would hang.
  static bool Reentered() { return entered != 0; }

 private:
  static inline thread_local volatile std::sig_atomic_t entered = 0;
};

}  // namespace summaryd
