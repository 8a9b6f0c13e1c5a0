// What summaryd._process.endings tells the runtime about how the interpreter ends.
#include "runtime/python/binding.h"
#include "runtime/writer/stop_signals.h"

namespace summaryd::python {

void DefineEndings(nb::module_& module) {
  module.def("observe_stop_signals", [] {
    const WritersLock lock;
    ObserveStopSignals();
  });
  module.def("excuse_ending", [] { Process::Get().ExcuseEnding(); });
  module.def("end_by_interrupt", [] { Process::Get().EndByInterrupt(); });
  module.def("note_first_spawned_rank",
             [] { Process::Get().open_streams().NoteFirstSpawnedRank(); });
  module.def("set_cut_short", [](bool on) { Process::Get().SetCutShort(on); });
  module.def("fail", [](const nb::bytes& type, const nb::bytes& message, const nb::bytes& source) {
    Process::Get().Fail(ToString(type), ToString(message), ToString(source));
  });
  module.def("finish", [] {
    WaitInterruptibly([](Interrupted interrupted) { Process::Get().Finish(interrupted); });
  });
}

}  // namespace summaryd::python
