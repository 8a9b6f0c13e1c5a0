#include "runtime/writer/signal_safe_streams.h"

#include <poll.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/clock.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"

namespace summaryd {

SignalSafeStreams::SignalSafeStreams() {
  if (!GetEnv("TORCHELASTIC_RUN_ID") || GetEnv("LOCAL_RANK") != "0") return;
  siblings_file_ = absl::StrCat("/proc/", getppid(), "/task/", getppid(), "/children");
  local_ranks_ = ParseUnsigned(GetEnv("LOCAL_WORLD_SIZE").value_or("")).value_or(0);
}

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
  Replace(nullptr, &control);
  spool::PassNotice(notice_, control);
}

void SignalSafeStreams::Remove(spool::StreamControl& control) {
  steps_of_closed_ += spool::StepsSinceNotice(control);
  Replace(&control, nullptr);
}

void SignalSafeStreams::AfterForkInChild() {
  for (std::atomic<spool::StreamControl*>& slot : controls_) slot = nullptr;
  pid_ = getpid();
  notice_.signal = 0;
  local_ranks_ = 0;
}

void SignalSafeStreams::Excuse() {
  ForEach([](spool::StreamControl& control) { control.death_is_normal = 1; });
}

// Often only rank 0 has a writer, so no stream shows that another rank has failed. But torchrun has
// reaped that rank before it signals the rest. When it only passes a signal on, it waits for the
// first rank before it reaps any.
bool SignalSafeStreams::HasLostPeer() const {
  if (local_ranks_ < 2) return false;
  const Fd file(open(siblings_file_.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 1024> pids{};
  const ssize_t size = read(file.get(), pids.data(), pids.size());
  return size > 0 && std::cmp_less(size, pids.size()) &&
         std::cmp_less(std::ranges::count(pids, ' '), local_ranks_);
}

void SignalSafeStreams::TakeNotice(int number, bool is_from_parent) {
  if (getpid() != pid_) return;
  // The first SIGTERM says why the job ends. A launcher often sends another.
  if (NoticeBehind(spool::Ending::kError) == SIGTERM) return;
  notice_.follows_peer = number == SIGTERM && is_from_parent && HasLostPeer() ? 1 : 0;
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
    steps = std::max(steps, spool::StepsSinceNotice(control));
  });
  return spool::WasPreempted(notice_, steps, ending, UnixSeconds()) ? notice_.signal.load() : 0;
}

}  // namespace summaryd
