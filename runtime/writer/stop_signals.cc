#include "runtime/writer/stop_signals.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <utility>

namespace summaryd {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

// A library may save our handler, and call or restore it later. So each handler of the program has
// its own handler of ours, which always calls that one.
constexpr size_t kMaxHandlers = 16;
std::array<struct sigaction, kMaxHandlers> wrapped;
size_t wrapped_count = 0;
std::atomic<uint32_t> signal_count = 0;

template <size_t kIndex>
void CountAndCall(int number, siginfo_t* info, void* context) {
  ++signal_count;
  const struct sigaction& action = wrapped[kIndex];
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

constexpr auto kOurHandlers = []<size_t... kIndexes>(std::index_sequence<kIndexes...>) {
  return std::array<Handler, kMaxHandlers>{CountAndCall<kIndexes>...};
}(std::make_index_sequence<kMaxHandlers>());

}  // namespace

void ObserveStopSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || std::ranges::count(kOurHandlers, action.sa_sigaction) > 0) {
      continue;
    }
    size_t index = 0;
    while (index < wrapped_count && wrapped[index].sa_sigaction != action.sa_sigaction) ++index;
    if (index == kMaxHandlers) continue;
    if (index == wrapped_count) wrapped[wrapped_count++] = action;
    action.sa_sigaction = kOurHandlers[index];
    sigaction(number, &action, nullptr);
  }
}

sighandler_t HandlerBehind(const struct sigaction& action) {
  const auto index = static_cast<size_t>(std::ranges::find(kOurHandlers, action.sa_sigaction) -
                                         kOurHandlers.begin());
  return index < kMaxHandlers ? wrapped[index].sa_handler : action.sa_handler;
}

uint32_t StopSignalCount() { return signal_count; }

}  // namespace summaryd
