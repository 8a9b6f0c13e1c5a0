// The part of WriterCore that makes findings of readings, and takes the daemon's stop.
#include <cmath>

#include "absl/functional/bind_front.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/writer/writer_core.h"

namespace summaryd {

absl::Status WriterCore::Tap(std::string_view tag, const Stats& stats, int64_t step,
                             double unix_seconds, bool may_be_mask) {
  const WritersLock lock;
  SUMMARYD_ASSIGN_OR_RETURN(TagState* const state, StateOf(tag));
  MaintainIfDue(UnixSeconds());
  Reading reading = Reading::Of(stats);
  if (may_be_mask && stats.counts.kinds() == kNegInf) {
    Track(*state, Harm::kNone, {.tag = tag, .step = step, .wall_time_unix_seconds = unix_seconds},
          reading);
    reading.counts.neg_inf = 0;
    Track(*state, Harm::kDamage, {.tag = tag, .step = step, .wall_time_unix_seconds = unix_seconds},
          reading);
  } else {
    Observe(*state, tag, reading, step, unix_seconds);
  }
  return absl::OkStatus();
}

void WriterCore::Observe(TagState& state, std::string_view tag, const Reading& reading,
                         int64_t step, double unix_seconds) {
  if (reading.counts.size == 0) return;
  const bool bad = reading.counts.nonfinite() > 0;
  if (bad && gate_.active()) {
    gate_.Hold(
        {.tag = std::string(tag), .reading = reading, .step = step, .unix_seconds = unix_seconds},
        absl::bind_front(&WriterCore::Release, this));
    return;
  }
  const Point point = {.tag = tag, .step = step, .wall_time_unix_seconds = unix_seconds};
  Track(state, Harm::kDamage, point, reading);
  if (!bad && state.harmless) Track(state, Harm::kNone, point, reading);
}

void WriterCore::Track(TagState& state, Harm harm, const Point& point, const Reading& reading) {
  if (harm == Harm::kNone && !state.harmless) state.harmless = std::make_unique<TagHealth>();
  std::optional<Finding> finding =
      tracker_.Observe(harm == Harm::kNone ? *state.harmless : state.health, reading, point.step,
                       point.wall_time_unix_seconds);
  if (!finding) return;
  finding->harm = harm;
  Report(point, *finding);
  if (harm == Harm::kNone && finding->recovered) state.harmless.reset();
}

// Runs under the lock, by way of the gate.
void WriterCore::Release(const SkipGate::Held& held, bool skipped) {
  Track(**StateOf(held.tag), skipped ? Harm::kNone : Harm::kDamage,
        {.tag = held.tag, .step = held.step, .wall_time_unix_seconds = held.unix_seconds},
        held.reading);
}

void WriterCore::ReleaseHeld(double before_unix_seconds, bool skipped) {
  gate_.Drain(before_unix_seconds, skipped, absl::bind_front(&WriterCore::Release, this));
}

void WriterCore::ExcuseHeld() {
  const WritersLock lock;
  ReleaseHeld(HUGE_VAL, /*skipped=*/true);
}

void WriterCore::WatchScaler(bool watching) {
  const WritersLock lock;
  gate_.Watch(watching);
  if (!gate_.active()) ReleaseHeld(HUGE_VAL, /*skipped=*/false);
}

void WriterCore::ReportStep(std::span<const TaggedFinding> findings, int64_t step,
                            double unix_seconds, bool skipped) {
  const WritersLock lock;
  MaintainIfDue(UnixSeconds());
  if (stream_) stream_->writer->control().last_step.store(step, std::memory_order_relaxed);
  for (const TaggedFinding& tagged : findings) {
    Report({.tag = tagged.tag, .step = tagged.step, .wall_time_unix_seconds = tagged.unix_seconds},
           tagged.finding);
  }
  gate_.OnStep(step, unix_seconds, skipped, absl::bind_front(&WriterCore::Release, this));
}

void WriterCore::AddMagnitudes(std::span<const Magnitudes> rows, double unix_seconds) {
  for (const Magnitudes& row : rows) {
    const std::string record = EncodeMagnitudes(row, unix_seconds);
    const WritersLock lock;
    if (open_) Append(record, spool::Weight::kBulky);
  }
}

void WriterCore::SettleTags() {
  const int64_t step = stream_->writer->control().last_step;
  for (auto& [name, tag] : tags_) {
    for (TagHealth* health : {&tag.health, tag.harmless.get()}) {
      if (auto finding = health != nullptr ? FindingTracker::Settle(*health) : std::nullopt) {
        finding->harm = health == &tag.health ? Harm::kDamage : Harm::kNone;
        Report({.tag = name, .step = step, .wall_time_unix_seconds = UnixSeconds()}, *finding);
      }
    }
  }
}

void WriterCore::Report(const Point& point, const Finding& finding) {
  const bool spooled = Append(EncodeFinding(point, finding), spool::Weight::kUrgent);
  // One ring serves for all that follows from a step's first cause.
  const bool follows = finding.watched && !finding.watched->made;
  if (finding.recovered || finding.occurrences > 1 || finding.harm == Harm::kNone || follows)
    return;
  if (spooled) {
    stream_->link->dir()->RingUrgently();
  } else {
    // No daemon will hear of it.
    Tell(absl::StrFormat("ALERT in run %s: %s is not finite at step %d (%s)",
                         Quoted(destination_.header.run), Quoted(point.tag), point.step,
                         Describe(finding.counts)));
  }
}

absl::Status WriterCore::CheckStop() {
  const WritersLock lock;
  return TakeStop();
}

absl::Status WriterCore::TakeStop() {
  if (!stream_ || stream_->writer->control().stop_requested == 0) return absl::OkStatus();
  spool::StreamControl& control = stream_->writer->control();
  control.stop_requested = 0;
  const std::string stop = RepairUtf8(control.stop.Load());
  stream_->link->PrintNotices();
  // Once, so that whoever catches it can still log, through any of the process's writers.
  return Process::Get().IsNewStop(ParseStop(stop).incident) ? absl::AbortedError(stop)
                                                            : absl::OkStatus();
}

std::optional<int64_t> WriterCore::LatestStep() const {
  const WritersLock lock;
  if (!open_) return std::nullopt;
  return stream_ ? stream_->writer->control().last_step.load() : 0;
}

}  // namespace summaryd
