#pragma once

#include "runtime/numerics/stats.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Clears the fields that never leave the writer's host, and are never stored in a run's folder.
inline void KeepPublicFields(v1::StreamHeader& header) {
  header.clear_address();
  header.clear_credentials();
  header.clear_webhook();
  header.clear_config();
  header.clear_spool_folder();
  header.clear_adopted();
}

inline Counts FromProto(const v1::Counts& counts) {
  return {.nan = counts.nan(),
          .pos_inf = counts.pos_inf(),
          .neg_inf = counts.neg_inf(),
          .size = counts.size()};
}

}  // namespace summaryd
