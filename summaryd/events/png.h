#pragma once

#include "absl/status/status.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// Replaces the image's pixels with a PNG of them. On failure the image is unchanged.
absl::Status EncodePng(v1::Image& image);

}  // namespace summaryd
