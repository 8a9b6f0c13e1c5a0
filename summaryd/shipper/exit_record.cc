#include "summaryd/shipper/exit_record.h"

#include <algorithm>
#include <cmath>

namespace summaryd {

v1::Record ExitRecordOf(const v1::StreamHeader& header, const spool::StreamControl& control) {
  v1::Record record;
  record.set_sequence(spool::kMaxSequence);
  record.set_step(control.last_step);
  const double alive = control.alive_unix_seconds;
  const double started = header.started_unix_seconds();
  record.set_wall_time_unix_seconds(std::isfinite(alive) ? std::max(alive, started) : started);
  v1::Exit& exit = *record.mutable_exit();
  if (control.closed == 1) {
    if (!exit.ParseFromString(control.exit.Load())) exit.Clear();
  } else if (control.death_is_normal == 0) {
    exit.set_kind(v1::Exit::KIND_DIED);
  } else {
    exit.set_cut_short(true);
  }
  return record;
}

}  // namespace summaryd
