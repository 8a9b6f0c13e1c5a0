#include "runtime/writer/signal_safe_streams.h"

#include <poll.h>

#include <algorithm>

#include "runtime/base/clock.h"

namespace summaryd {

template <typename Visit>
void SignalSafeStreams::ForEach(const Visit& visit) const {
  for (const std::atomic<spool::StreamControl*>& slot : controls_) {
    if (spool::StreamControl* control = slot) visit(*control);
  }
}

void SignalSafeStreams::Replace(spool::StreamControl* from, spool::StreamControl* to) {
  for (std::atomic<spool::StreamControl*>& slot : controls_) {
    spool::StreamControl* expected = from;
    if (slot.compare_exchange_strong(expected, to)) return;
  }
}

void SignalSafeStreams::Add(spool::StreamControl& control) {
  spool::StartCounting(control.peers, most_peers_);
  Replace(nullptr, &control);
  spool::PassNotice(notice_, control);
}

void SignalSafeStreams::Remove(spool::StreamControl& control) {
  steps_of_closed_ += control.steps_since_notice.load();
  Replace(&control, nullptr);
}

void SignalSafeStreams::AfterForkInChild() {
  for (std::atomic<spool::StreamControl*>& slot : controls_) slot = nullptr;
  pid_ = getpid();
  notice_.signal = 0;
  most_peers_ = 0;
}

void SignalSafeStreams::Excuse() {
  ForEach([](spool::StreamControl& control) { control.death_is_normal = 1; });
}

void SignalSafeStreams::NoteFirstSpawnedRank() {
  most_peers_ = UINT32_MAX;
  ForEach([&](spool::StreamControl& control) { spool::StartCounting(control.peers, most_peers_); });
}

bool SignalSafeStreams::HasLostPeer() const {
  bool has_lost = false;
  ForEach([&](const spool::StreamControl& control) {
    has_lost = has_lost || spool::HasLostPeer(control.peers);
  });
  return has_lost;
}

void SignalSafeStreams::TakeNotice(int number, bool is_from_parent) {
  if (getpid() != pid_) return;
  // The first SIGTERM says why the job ends. A launcher often sends another.
  const uint32_t earlier = NoticeBehind(spool::Ending::kError);
  if (earlier == SIGTERM) return;
  // After an earlier notice, it is that notice which has ended the peer.
  notice_.follows_peer =
      earlier == 0 && number == SIGTERM && is_from_parent && HasLostPeer() ? 1 : 0;
  notice_.unix_seconds = UnixSeconds();
  notice_.signal = number;
  steps_of_closed_ = 0;
  ForEach([&](spool::StreamControl& control) { spool::PassNotice(notice_, control); });
}

void SignalSafeStreams::EndBySignal() {
  constexpr Duration kLongestWait = std::chrono::seconds(1);
  if (getpid() != pid_) return;
  ForEach([](spool::StreamControl& control) {
    control.alive_unix_seconds = UnixSeconds();
    control.ended_by_signal = 1;
    control.closed = 1;
  });
  for (const Instant deadline = Now() + kLongestWait; Now() < deadline; poll(nullptr, 0, 2)) {
    bool is_worth_waiting = false;
    ForEach([&](const spool::StreamControl& control) {
      is_worth_waiting |= control.delivered == 0 && control.death_is_normal == 0 &&
                          control.away_since_unix_seconds == 0;
    });
    if (!is_worth_waiting) return;
  }
}

void SignalSafeStreams::NoteCrash() {
  if (getpid() != pid_ || NoticeBehind(spool::Ending::kError) != 0) return;
  // The notice is made stale, and not removed, so `summaryd run` can still count the steps since.
  ForEach([](spool::StreamControl& control) { control.notice.unix_seconds = 0; });
}

uint32_t SignalSafeStreams::NoticeBehind(spool::Ending ending) const {
  if (notice_.signal == 0) return 0;
  uint64_t steps = steps_of_closed_;
  ForEach([&](const spool::StreamControl& control) {
    steps = std::max(steps, control.steps_since_notice.load());
  });
  return spool::WasPreempted(notice_, steps, ending, UnixSeconds()) ? notice_.signal.load() : 0;
}

}  // namespace summaryd
