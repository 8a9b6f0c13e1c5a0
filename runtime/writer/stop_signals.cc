#include "runtime/writer/stop_signals.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <utility>

#include "runtime/spool/preemption.h"
#include "runtime/writer/process.h"

namespace summaryd {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

// Marks our handler where it stands in for the default action. A second copy of the runtime must
// not wrap that one, or the signal would no longer end the process. Only SIGCHLD has a use for the
// flag.
constexpr int kStandInFlag = SA_NOCLDSTOP;

// A library may save our handler, and call or restore it later. So each handler of the program has
// its own handler of ours, which always calls that one.
constexpr size_t kMaxHandlers = 32;
std::array<struct sigaction, kMaxHandlers> wrapped;
size_t wrapped_count = 0;
std::atomic<uint32_t> signal_count = 0;
std::atomic<uint32_t> interrupt_count = 0;

constexpr std::array kCrashSignals = {SIGABRT, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
std::array<struct sigaction, kCrashSignals.size()> crash_actions;  // Those that ours has replaced.
std::atomic<bool> observes_crashes = false;

// The program's own handler, such as Python's faulthandler, takes over from here.
void OnCrash(int number, siginfo_t* info, void* context) {
  Process::Get().open_streams().NoteCrash();
  const struct sigaction& own =
      crash_actions[std::ranges::find(kCrashSignals, number) - kCrashSignals.begin()];
  if (own.sa_handler == SIG_DFL) return DieOfSignal(number);
  sigaction(number, &own, nullptr);
  (own.sa_flags & SA_SIGINFO) != 0 ? own.sa_sigaction(number, info, context)
                                   : own.sa_handler(number);
}

// After a notice, a crash has to be told from the scheduler's SIGKILL.
void ObserveCrashes() {
  if (observes_crashes.exchange(true)) return;
  for (size_t i = 0; i < kCrashSignals.size(); ++i) {
    struct sigaction& own = crash_actions[i];
    if (sigaction(kCrashSignals[i], nullptr, &own) != 0 || own.sa_handler == SIG_IGN) continue;
    struct sigaction action = own;
    action.sa_sigaction = OnCrash;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    sigaction(kCrashSignals[i], &action, nullptr);
  }
}

void NoteAndCall(Handler self, const struct sigaction& action, int number, siginfo_t* info,
                 void* context) {
  const int saved_errno = errno;
  if (number == SIGINT || number == SIGTERM) ++signal_count;
  if (number == SIGINT) ++interrupt_count;
  // A handler that was installed later may call this one, and perhaps with no `info`. That handler
  // then decides what happens.
  struct sigaction current{};
  sigaction(number, nullptr, &current);
  const bool is_in_front = current.sa_sigaction == self;
  if (spool::IsNoticeSignal(number)) {
    const bool has_info = is_in_front && (current.sa_flags & SA_SIGINFO) != 0;
    Process::Get().open_streams().TakeNotice(number, has_info && info->si_pid == getppid());
    ObserveCrashes();
  }
  errno = saved_errno;
  if (action.sa_handler == SIG_DFL) {
    // The first process of a container survives a signal that it does not handle.
    if (!is_in_front || getpid() == 1) return;
    Process::Get().open_streams().EndBySignal();
    DieOfSignal(number);
  } else if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

template <size_t kIndex>
void OurHandler(int number, siginfo_t* info, void* context) {
  NoteAndCall(OurHandler<kIndex>, wrapped[kIndex], number, info, context);
}

constexpr auto kOurHandlers = []<size_t... kIndexes>(std::index_sequence<kIndexes...>) {
  return std::array<Handler, kMaxHandlers>{OurHandler<kIndexes>...};
}(std::make_index_sequence<kMaxHandlers>());

void ObserveSignal(int number) {
  struct sigaction action{};
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN ||
      std::ranges::count(kOurHandlers, action.sa_sigaction) > 0) {
    return;
  }
  const bool is_default = action.sa_handler == SIG_DFL;
  if (is_default ? number == SIGINT : (action.sa_flags & kStandInFlag) != 0) return;
  size_t index = 0;
  while (index < wrapped_count && wrapped[index].sa_sigaction != action.sa_sigaction) ++index;
  if (index == kMaxHandlers) return;
  if (index == wrapped_count) wrapped[wrapped_count++] = action;
  action.sa_sigaction = kOurHandlers[index];
  if (is_default) action.sa_flags = kStandInFlag | SA_RESTART | SA_ONSTACK;
  action.sa_flags |= SA_SIGINFO;
  sigaction(number, &action, nullptr);
}

}  // namespace

void ObserveStopSignals() {
  ObserveSignal(SIGINT);
  for (const int number : spool::kNoticeSignals) ObserveSignal(number);
}

sighandler_t HandlerBehind(const struct sigaction& action) {
  const auto index = static_cast<size_t>(std::ranges::find(kOurHandlers, action.sa_sigaction) -
                                         kOurHandlers.begin());
  return index < kMaxHandlers ? wrapped[index].sa_handler : action.sa_handler;
}

void DieOfSignal(int number) {
  static_cast<void>(std::signal(number, SIG_DFL));
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, number);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  static_cast<void>(std::raise(number));
}

uint32_t StopSignalCount() { return signal_count; }
uint32_t InterruptCount() { return interrupt_count; }

}  // namespace summaryd
