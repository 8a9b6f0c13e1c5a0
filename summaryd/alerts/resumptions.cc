#include "summaryd/alerts/resumptions.h"

#include <algorithm>
#include <ranges>

namespace summaryd {
namespace {

// The daemon may notice a silent host only after the scheduler has started the job again.
bool IsRequeueOf(const v1::StreamHeader& stream, const v1::StreamHeader& earlier) {
  return stream.scheduler_job() == earlier.scheduler_job() &&
         stream.scheduler_restarts() > earlier.scheduler_restarts();
}

}  // namespace

bool Resumptions::Resumes(const v1::StreamHeader& stream, const Departure& gone) const {
  if (IsRequeueOf(stream, gone.header)) return true;
  // A launcher may give each attempt the same job id, but a rank that starts late has it too.
  if (stream.job_id() == gone.header.job_id() && stream.rank() != gone.header.rank()) return false;
  const auto ran_before = [&](const v1::StreamHeader& other) {
    return other.job_id() == stream.job_id() && other.started_unix_seconds() <= gone.unix_seconds;
  };
  return !ran_before(stream) &&
         std::ranges::none_of(ledger_->live() | std::views::values, ran_before);
}

void Resumptions::FindSuccessor(Departure& gone) const {
  for (const auto& [id, stream] : ledger_->live()) {
    if (!gone.resumed_on && Resumes(stream, gone)) gone.resumed_on = stream.host();
  }
}

void Resumptions::Connect(const v1::StreamHeader& stream) {
  departures_.erase(stream.stream_id());
  for (auto& [id, gone] : departures_) {
    if (!gone.resumed_on && Resumes(stream, gone)) gone.resumed_on = stream.host();
  }
}

void Resumptions::Disconnect(uint64_t stream_id) {
  const auto stream = ledger_->live().find(stream_id);
  if (stream == ledger_->live().end()) return;
  Departure& gone = departures_[stream_id];
  gone = {.header = stream->second, .unix_seconds = UnixSeconds(), .resumed_on = std::nullopt};
  FindSuccessor(gone);
}

std::optional<std::string> Resumptions::TakeSuccessorOf(const v1::StreamHeader& gone) {
  if (const auto known = departures_.extract(gone.stream_id())) return known.mapped().resumed_on;
  Departure earlier = {
      .header = gone, .unix_seconds = created_unix_seconds_, .resumed_on = std::nullopt};
  FindSuccessor(earlier);
  return earlier.resumed_on;
}

bool Resumptions::Settles(const v1::StreamHeader& stream, const v1::Incident& lost) const {
  Departure gone;
  gone.header.set_job_id(lost.job_id());
  gone.header.set_rank(lost.rank());
  gone.header.set_scheduler_restarts(UINT32_MAX);  // Unknown, so only the times can tell.
  gone.unix_seconds = lost.opened_unix_seconds();
  return Resumes(stream, gone);
}

}  // namespace summaryd
