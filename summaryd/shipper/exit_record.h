#pragma once

#include "runtime/spool/format.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Says how a stream has ended. The record has a fixed position, so every Shipper sends the same
// one.
v1::Record ExitRecordOf(const v1::StreamHeader& header, const spool::StreamControl& control);

}  // namespace summaryd
