// Functions that read or change a single incident.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "summaryd/alerts/verdict.h"

namespace summaryd {

inline constexpr size_t kIncidentIdDigits = 12;

template <typename Range>
bool Contains(const Range& values, uint64_t value) {
  return std::ranges::find(values, value) != values.end();
}

v1::Incident::Tensor WithOrigin(v1::Incident::Tensor tensor, const v1::StreamHeader& stream,
                                double unix_seconds);
// A finding's tensor, as of the first bad value of `streak`, which a rule has counted.
v1::Incident::Tensor TensorOf(const v1::StreamHeader& stream, const v1::Record& record,
                              const v1::Streak& streak);

// What a watch saw where the incident began.
inline const v1::Watched& WatchedOf(const v1::Incident& incident) {
  return incident.has_watched_spike() ? incident.watched_spike() : incident.first().watched();
}

// What a watch can say of where a bad value began: an op made it, or it was there before the step
// read it, or neither is known.
enum class Answer : uint8_t { kMadeHere, kCameIn, kNotSeen };
Answer AnswerOf(const v1::Watched& watched);
// Whether the incident is about a bad value that a watch takes for a cause, and so has an answer.
bool HasAnswer(const v1::Incident& incident);

inline uint64_t TotalOf(const v1::Finding::Skips& skips) {
  return skips.for_damage() + skips.for_spikes();
}

const v1::Incident::Member* MemberOf(const v1::Incident& incident, uint64_t stream_id);

// Returns the key of the tensor that a finding is about, within its stream. For damage to a logged
// tensor in the first attempt, that is the hash of its tag.
uint64_t KeyOf(const v1::Record& record);

// Whether the job ended because a rule asked it to.
inline bool IsStop(const v1::Exit& exit) {
  return exit.type() == "summaryd.Stopped" || exit.type() == "summaryd::Stopped";
}

// Returns the last tensor that the incident lists.
const v1::Incident::Tensor& LatestTensor(const v1::Incident& incident);

// Whether the incident waits for that tensor of that stream to recover.
bool HoldsAsBad(const v1::Incident& incident, uint64_t stream_id, uint64_t key);

// Whether `newcomer` came earlier in execution order.
bool RanBefore(const v1::Incident::Tensor& newcomer, const v1::Incident::Tensor& other);

// How many listed tensors were checked at once with the first, as the leaves of a pytree are.
size_t TiedWithFirst(const v1::Incident& incident);

// Adds a tensor to the incident in execution order. Returns whether the incident's first tensor
// changed.
bool AddTensor(v1::Incident& incident, v1::Incident::Tensor tensor);

// Whether the first tensor went bad on several ranks at one step, so that no rank is to blame.
bool IsTied(const v1::Incident& incident);

void AddRank(v1::Incident& incident, uint32_t rank);

// Makes a tensor that is listed the first.
void Blame(v1::Incident& incident, const std::string& tag);

// Takes on a verdict's severity, receivers and stop. Returns whether that escalates the incident.
bool Escalate(v1::Incident& incident, const Verdict& verdict);

// Makes the incident fire, as of `unix_seconds`. Returns whether it had resolved before.
bool MarkActive(v1::Incident& incident, int64_t step, double unix_seconds);
void MarkResolved(v1::Incident& incident, double unix_seconds);

// Whether the incident is about a job that failed or died.
bool IsEnding(const v1::Incident& incident);
// Whether the job's exit followed the trouble that the incident is about.
bool HasLaterExit(const v1::Incident& incident);
bool IsNonfinite(const v1::Incident& incident);
// Whether trouble of that severity may be put down to this incident.
bool CanExplain(const v1::Incident& incident, v1::Incident::Severity severity);
// Whether the incident resolved so recently that new trouble makes it fire again.
bool CanRelapse(const v1::Incident& incident, double unix_seconds);
bool AreNeighbours(int64_t step, int64_t other);
// Where no record opens an incident, the time stands in for a sequence number.
uint64_t SequenceAt(double unix_seconds);

}  // namespace summaryd
