#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace summaryd::python {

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
  // An interpreter that is exiting ends a daemon thread here by unwinding it, which would abort the
  // process at the first destructor on the way. The thread waits for the exit instead.
  void Retake() {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      while (true) pause();
    }
  }

  PyThreadState* state_;
};

}  // namespace summaryd::python
