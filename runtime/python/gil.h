#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace summaryd::python {

// Wraps a call that may take the GIL, as all Python code does. At that point an exiting interpreter
// ends a daemon thread by unwinding its stack, which would crash the process in our frames. The
// thread waits for the exit instead. What lies inside `call` is still unwound, without the GIL, so
// it must own no Python object: make those outside, and pass them as `arguments`.
template <typename Call, typename... Arguments>
auto UnlessExiting(const Call& call, const Arguments&... arguments) {
  try {
    return call(arguments...);
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

// Lets other Python threads run for as long as it exists.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { Retake(); }

  // Runs Python's signal handlers. True if one raised, as Ctrl-C's does.
  bool SignalRaised() {
    Retake();
    const bool raised = PyErr_CheckSignals() != 0;
    state_ = PyEval_SaveThread();
    return raised;
  }

 private:
  void Retake() { UnlessExiting(PyEval_RestoreThread, state_); }

  PyThreadState* state_;
};

}  // namespace summaryd::python
