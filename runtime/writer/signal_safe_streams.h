#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "runtime/spool/peers.h"
#include "runtime/spool/preemption.h"

namespace summaryd {

// The open streams of a process, where a signal handler can reach them without a lock, and the
// latest notice from a scheduler. Every method is async-signal-safe.
class SignalSafeStreams {
 public:
  void Add(spool::StreamControl& control);
  void Remove(spool::StreamControl& control);
  // The streams and the notice stay with the parent.
  void AfterForkInChild();

  // However the process ends, the streams that are open now raise no alert.
  void Excuse();

  // This is the first rank of torch.multiprocessing.spawn, which sets no variable to say so.
  void NoteFirstSpawnedRank();

  void TakeNotice(int number, bool is_from_parent);
  // The process is about to die of a notice signal. Ends the streams and waits briefly for their
  // delivery, because a scheduler kills the helper as soon as the process is gone.
  void EndBySignal();
  // The process is about to die of a crash.
  void NoteCrash();

  // Returns the signal that preempted the process, if it ends now in that way, or else 0.
  uint32_t NoticeBehind(spool::Ending ending) const;
  // The latest notice signal, however long ago it came, or else 0.
  uint32_t last_signal() const { return notice_.signal; }

 private:
  void Replace(spool::StreamControl* from, spool::StreamControl* to);
  bool HasLostPeer() const;
  template <typename Visit>
  void ForEach(const Visit& visit) const;

  std::array<std::atomic<spool::StreamControl*>, 1024> controls_{};
  std::atomic<pid_t> pid_ = getpid();  // A child of vfork() shares this object.
  spool::Notice notice_{};
  // Logged since the notice by streams that are closed.
  std::atomic<uint64_t> steps_of_closed_ = 0;
  std::atomic<uint32_t> most_peers_ = spool::PeersByEnvironment();
};

}  // namespace summaryd
