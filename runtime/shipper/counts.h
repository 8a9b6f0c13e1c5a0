#pragma once

#include "runtime/numerics/stats.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

inline Counts FromProto(const v1::Counts& counts) {
  return {.nan = counts.nan(),
          .pos_inf = counts.pos_inf(),
          .neg_inf = counts.neg_inf(),
          .size = counts.size()};
}

}  // namespace summaryd
