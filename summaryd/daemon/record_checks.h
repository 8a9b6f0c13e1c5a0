#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Refuses what would stop one of TensorBoard's loaders or blank a card, and turns pixels into a
// PNG. `bytes` is the record's size as it arrived. Its tag is not looked at.
absl::Status PrepareKind(v1::Record& record, size_t bytes);

}  // namespace summaryd
