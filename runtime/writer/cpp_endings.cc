#include "runtime/writer/cpp_endings.h"

#include <cxxabi.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <typeinfo>

#include "runtime/writer/process.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd {
namespace {

std::terminate_handler previous_handler = nullptr;

std::string NameOf(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : type.name();
}

std::string WhatOf(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "";
  }
}

void OnTerminate() {
  if (const std::type_info* type = abi::__cxa_current_exception_type()) {
    Process::Get().Fail(NameOf(*type), WhatOf(std::current_exception()), "");
    Process::Get().Finish(NeverInterrupted);
  }
  if (previous_handler != nullptr) previous_handler();
  std::abort();
}

void OnInterrupt(int number) {
  Process::Get().open_streams().Excuse();
  // A handler that was installed later may call this one. It then decides what happens.
  struct sigaction current{};
  sigaction(number, nullptr, &current);
  if (HandlerBehind(current) == OnInterrupt) DieOfSignal(number);
}

}  // namespace

void WatchCppEndings() {
  static std::once_flag once;
  std::call_once(once, [] {
    Process::Get();
    previous_handler = std::set_terminate(OnTerminate);
    struct sigaction action{};
    if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
    action.sa_handler = OnInterrupt;
    sigaction(SIGINT, &action, nullptr);
  });
}

}  // namespace summaryd
