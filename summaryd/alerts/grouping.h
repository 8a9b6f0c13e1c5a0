// Whether a bad tensor belongs to an incident, and whether people must then hear its name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/base/names.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// The daemon corrects a clock that is over 30 s off, so two hosts differ by less than this.
inline constexpr double kClockErrorSeconds = 60;

// The same for all streams of one process.
uint64_t ProcessOf(const v1::StreamHeader& stream);

// Tensors of one series count their steps alike, on every rank: a logged tag is a series, and all
// the tensors of a watch are one.
uint64_t SeriesOf(const v1::Incident::Tensor& tensor);

// Whether `tensor` was finite at no more than one step since the incident began. Findings can
// arrive out of order, so the incident's own first tensor must pass the same test against `tensor`.
bool WentBadAlong(const v1::Incident& incident, const v1::Incident::Tensor& tensor);

// Whether a finding is about a logged loss or a watch's damage. A loss that has been Inf from its
// first value, as a best_loss is, does not count.
bool IsDivergence(const v1::Record& record);

// The tensor's name, after that of its sub-run if it has one.
std::string FullName(const v1::Incident::Tensor& tensor);

// Adds the tensor to the incident's `names`, unless it is there or is plain spread.
void AddName(v1::Incident& incident, const v1::Incident::Tensor& tensor, bool is_loss);

// Past this many names, an incident lists only those of losses.
inline constexpr int kMaxNames = 1000;

}  // namespace summaryd
