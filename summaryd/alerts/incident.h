// Questions about one incident, and changes to it, that need no other.
#pragma once

#include <cstdint>
#include <string>

#include "summaryd/alerts/verdict.h"

namespace summaryd {

const v1::Incident::Member* MemberOf(const v1::Incident& incident, uint64_t stream_id);

// Whether the incident waits for this tag of this stream to recover.
bool HoldsAsBad(const v1::Incident& incident, uint64_t stream_id, const std::string& tag);

// Whether `newcomer` came earlier in execution order.
bool RanBefore(const v1::Incident::Tensor& newcomer, const v1::Incident::Tensor& other);

// Lists a tensor in its place. Returns whether it became the incident's first.
bool AddTensor(v1::Incident& incident, v1::Incident::Tensor tensor);

// Makes a tensor that is listed the first.
void Blame(v1::Incident& incident, const std::string& tag);

// Takes on a verdict's severity, receivers and stop. Returns whether that escalates the incident.
bool Escalate(v1::Incident& incident, const Verdict& verdict);

// Makes it fire, as of `unix_seconds`. Returns whether it had resolved.
bool MarkActive(v1::Incident& incident, int64_t step, double unix_seconds);
void MarkResolved(v1::Incident& incident, double unix_seconds);

}  // namespace summaryd
