#include "runtime/watch/watcher.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr size_t kMaxLeadUp = 6;
constexpr double kNotableGrowth = 10;
constexpr std::array kHarms = {Harm::kDamage, Harm::kContained, Harm::kNone};

size_t At(Harm harm) { return static_cast<size_t>(harm); }

std::string OpKey(const Sighting& sighting) {
  return sighting.watched.op + " " + sighting.watched.source;
}

bool IsState(const Sighting& sighting) {
  return sighting.watched.subject == Subject::kWeight ||
         sighting.watched.subject == Subject::kState;
}

// An optimizer's op works on scratch tensors, so the state that goes bad next lends it a name.
Sighting WithAName(const std::vector<Sighting>& sightings, size_t cause) {
  Sighting named = sightings[cause];
  const auto state = std::find_if(sightings.begin() + cause, sightings.end(), IsState);
  if (named.watched.phase == Phase::kUpdate && state != sightings.end()) {
    named.site = state->site;
    named.watched.subject = state->watched.subject;
  }
  return named;
}

}  // namespace

uint32_t Watcher::Site(const std::string& name, Subject subject) {
  std::string tag = RepairUtf8(name, kMaxTagBytes - 1);
  if (!CheckTag(tag).ok()) tag.insert(0, "_");
  const auto [site, is_new] = sites_.try_emplace({tag, subject}, places_.size());
  if (is_new) places_.push_back({.name = tag, .subject = subject, .health = {}, .familiar = {}});
  return site->second;
}

Diagnosis Watcher::Foresee(const Trace& trace, bool scaled) const {
  return Diagnose(trace.sightings, scaled, [&](const Sighting& sighting) {
    const auto& familiar = places_[sighting.site].familiar;
    const auto found = familiar.find(OpKey(sighting));
    return found == familiar.end() ? 0 : found->second;
  });
}

Watcher::Outcome Watcher::Judge(const Trace& trace, const Step& step,
                                absl::FunctionRef<std::string()> save_evidence) {
  has_judged_ = true;
  const Diagnosis diagnosis = Foresee(trace, step.scale.has_value());
  Outcome outcome = {.harm = diagnosis.harm,
                     .skipped = diagnosis.skipped,
                     .cause = "",
                     .findings = {},
                     .rows = Chart(trace, diagnosis, step)};
  if (step.scale) FollowScaler(trace, diagnosis, step, save_evidence, outcome);

  // For each site, a bit for each harm that it has been reported with in this step.
  std::vector<uint8_t> reported(places_.size());
  bool state_is_bad = false;
  for (size_t i = 0; i < trace.sightings.size(); ++i) {
    const Harm harm = diagnosis.harms[i];
    const bool is_cause = i == diagnosis.cause && harm != Harm::kNone;
    Sighting sighting = is_cause ? WithAName(trace.sightings, i) : trace.sightings[i];
    Place& place = places_[sighting.site];
    if (diagnosis.harm != Harm::kDamage) place.familiar[OpKey(sighting)] |= sighting.counts.kinds();
    state_is_bad |= harm == Harm::kDamage && IsState(sighting);
    const bool is_op = sighting.watched.subject == Subject::kInner && !sighting.watched.op.empty();
    if ((is_op && !is_cause) || (reported[sighting.site] >> At(harm) & 1U) != 0) continue;
    reported[sighting.site] |= 1U << At(harm);

    // Once the weights are bad, every module seems to make NaN.
    sighting.watched.made =
        !state_is_bad_ && !sighting.watched.exchanged &&
        (is_cause || (sighting.watched.subject == Subject::kOutput && sighting.given == 0));
    if (is_cause) {
      // The batch that matters is that of the rank on which it began.
      if (!sighting.watched.exchanged && !std::exchange(evidence_saved_[At(harm)], true))
        sighting.watched.evidence = RepairUtf8(save_evidence());
      if (place.health[At(harm)].occurrences < kMaxStreak) {
        sighting.watched.lead_up = LeadUp(trace, step.number);
      }
      outcome.cause =
          absl::StrFormat("%s is not finite at step %d", Quoted(place.name), step.number);
      if (!sighting.watched.uncounted) outcome.cause += " (" + Describe(sighting.counts) + ")";
    }
    Report(sighting, harm, step, outcome);
  }
  state_is_bad_ = state_is_bad;
  NoteTheRest(trace, reported, step, outcome);
  return outcome;
}

void Watcher::NoteTheRest(const Trace& trace, std::span<const uint8_t> reported, const Step& step,
                          Outcome& outcome) {
  for (uint32_t site = 0; site < places_.size(); ++site) {
    const double magnitude = site < trace.magnitudes.size() ? trace.magnitudes[site] : -1;
    for (const Harm harm : kHarms) {
      // A place that is looked at only when there is trouble is in order when it is not seen.
      const bool bad_before = places_[site].health[At(harm)].occurrences > 0;
      const bool has_value = harm == Harm::kDamage && magnitude >= 0;
      if ((reported[site] >> At(harm) & 1U) == 0 && (bad_before || has_value)) {
        NoteFinite(site, harm, std::max(magnitude, 0.0), step, outcome);
      }
    }
  }
}

void Watcher::Report(const Sighting& sighting, Harm harm, const Step& step, Outcome& outcome) {
  Place& place = places_[sighting.site];
  std::optional<Finding> finding = Track(place.health[At(harm)], {.counts = sighting.counts},
                                         step.number, sighting.unix_seconds, step.attempt);
  if (!finding) return;
  const TagHealth& magnitudes = place.health[At(Harm::kDamage)];
  finding->recent = RecentValues(magnitudes);
  finding->timing.finite_after_order = magnitudes.finite_step_before.after_order;
  finding->timing.finite_after_unix_seconds = magnitudes.finite_step_before.unix_seconds;
  finding->harm = harm;
  finding->watched = sighting.watched;
  outcome.findings.push_back({.tag = place.name,
                              .step = step.number,
                              .unix_seconds = sighting.unix_seconds,
                              .finding = *std::move(finding)});
}

void Watcher::NoteFinite(uint32_t site, Harm harm, double magnitude, const Step& step,
                         Outcome& outcome) {
  Place& place = places_[site];
  if (auto finding = Track(place.health[At(harm)], {.counts = {}, .value = magnitude}, step.number,
                           step.unix_seconds)) {
    outcome.findings.push_back(Recovery(place, harm, *std::move(finding), step));
  }
}

TaggedFinding Watcher::Recovery(const Place& place, Harm harm, Finding finding, const Step& step) {
  finding.harm = harm;
  finding.watched.emplace().subject = place.subject;
  return {.tag = place.name,
          .step = step.number,
          .unix_seconds = step.unix_seconds,
          .finding = std::move(finding)};
}

// Skips are counted by the scale, since several of the caller's steps may go into one update.
void Watcher::FollowScaler(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                           absl::FunctionRef<std::string()> save_evidence, Outcome& outcome) {
  const std::optional<double> before = std::exchange(scale_, step.scale);
  if (!diagnosis.skipped) {
    if (!step.updated || !first_skip_) return;
    if (skips_ >= kMaxSkips) {
      TaggedFinding& recovery = outcome.findings.emplace_back(*first_skip_);
      recovery.step = step.number;
      recovery.unix_seconds = step.unix_seconds;
      recovery.finding.recovered = true;
    }
    first_skip_.reset();
    skips_ = 0;
    return;
  }
  if (!first_skip_) {
    const Sighting& cause = trace.sightings[*diagnosis.cause];
    first_skip_ = {.tag = places_[cause.site].name,
                   .step = step.number,
                   .unix_seconds = cause.unix_seconds,
                   .finding = {}};
    first_skip_->finding.counts = cause.counts;
    first_skip_->finding.occurrences = 1;
    first_skip_->finding.harm = Harm::kStalled;
    first_skip_->finding.attempt = step.attempt;
    first_skip_->finding.watched = cause.watched;
    first_skip_->finding.watched->made = true;
  }
  const bool backed_off = !before || *step.scale < *before || *step.scale == 0;
  if (!backed_off || skips_ == kMaxSkips) return;
  if (++skips_ < kMaxSkips) return;
  first_skip_->finding.watched->evidence = RepairUtf8(save_evidence());
  outcome.findings.push_back(*first_skip_);
}

std::vector<Growth> Watcher::LeadUp(const Trace& trace, int64_t step) const {
  std::vector<std::pair<double, Growth>> grown;
  for (uint32_t site = 0; site < places_.size(); ++site) {
    const Place& place = places_[site];
    std::vector<Sample> recent = RecentValues(place.health[At(Harm::kDamage)]);
    if (site < trace.magnitudes.size() && trace.magnitudes[site] >= 0) {
      recent.push_back({.step = step, .value = trace.magnitudes[site]});
    }
    if (recent.empty() || place.subject == Subject::kInner) continue;
    const double usual =
        std::ranges::max(std::span(recent).first((recent.size() + 2) / 3), {}, &Sample::value)
            .value;
    if (usual == 0 || recent.back().value < kNotableGrowth * usual) continue;
    const double growth = recent.back().value / usual;
    grown.emplace_back(
        growth, Growth{.name = place.name, .subject = place.subject, .recent = std::move(recent)});
  }
  std::ranges::sort(grown, std::greater(), &std::pair<double, Growth>::first);
  // Take two of each subject at most, or the gradients alone would fill the list.
  std::multimap<Subject, Growth> chosen;
  for (auto& [growth, entry] : grown) {
    const Subject subject = entry.subject;
    if (chosen.size() < kMaxLeadUp && chosen.count(subject) < 2)
      chosen.emplace(subject, std::move(entry));
  }
  std::vector<Growth> lead_up;
  lead_up.reserve(chosen.size());
  for (auto& [subject, entry] : chosen) lead_up.push_back(std::move(entry));
  return lead_up;
}

std::vector<Magnitudes> Watcher::Chart(const Trace& trace, const Diagnosis& diagnosis,
                                       const Step& step) {
  const auto narrow = [](double magnitude) {
    return std::isnan(magnitude)
               ? -1
               : static_cast<float>(std::min<double>(magnitude, std::numeric_limits<float>::max()));
  };
  std::vector<float> values(std::max(places_.size(), trace.magnitudes.size()), -1);
  std::ranges::transform(trace.magnitudes, values.begin(), narrow);
  for (size_t i = 0; i < trace.sightings.size(); ++i) {
    const Sighting& sighting = trace.sightings[i];
    float& value = values[sighting.site];
    if (diagnosis.harms[i] == Harm::kNone) {
      if (std::isfinite(value)) value = std::max(value, narrow(sighting.magnitude));
    } else if (!std::isnan(value)) {
      value = sighting.counts.pos_inf > 0 ? INFINITY : -INFINITY;
      if (sighting.counts.nan > 0) value = NAN;
    }
  }
  return WithPlaces(heat_map_.Add(step.number, step.unix_seconds, std::move(values),
                                  diagnosis.harm != Harm::kNone));
}

// Repeated now and then, in case a full spool dropped them.
std::vector<Magnitudes> Watcher::WithPlaces(std::vector<Magnitudes> rows) {
  for (Magnitudes& row : rows) {
    if (++rows_ % 200 != 0 && places_named_ == places_.size()) continue;
    places_named_ = places_.size();
    for (const Place& place : places_) row.places.emplace_back(place.name, place.subject);
  }
  return rows;
}

Watcher::Outcome Watcher::Settle(const Step& step) {
  Outcome outcome;
  outcome.rows = WithPlaces(heat_map_.Finish());
  for (Place& place : places_) {
    for (const Harm harm : kHarms) {
      if (auto finding = RecoverIfFinite(place.health[At(harm)])) {
        outcome.findings.push_back(Recovery(place, harm, *std::move(finding), step));
      }
    }
  }
  return outcome;
}

}  // namespace summaryd
