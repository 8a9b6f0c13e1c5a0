#include "runtime/watch/watcher.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

constexpr std::array kHarms = {Harm::kDamage, Harm::kContained, Harm::kNone};

// Magnitudes from more steps back than this are not those "before" a bad value.
constexpr uint64_t kRecentSteps = 8;
// Evaluations are taken to be at least this many steps apart.
constexpr uint64_t kLeastPeriod = 500;

std::string AsFlags(const std::string& note) {
  return absl::StrReplaceAll(note, {{"ops=True", "--ops"},
                                    {"replay=False", "--no-replay"},
                                    {"skip_spikes=True", "--skip-spikes"},
                                    {"layers_every=", "--layers-every "},
                                    {"evidence_mb=", "--evidence-mb "},
                                    {"evidence_mb", "--evidence-mb"},
                                    {"on_nonfinite=", "--on-nonfinite "}});
}

bool HasMagnitude(const Trace& trace, uint32_t site) {
  return site < trace.magnitudes.size() && trace.magnitudes[site] >= 0;
}

size_t At(Harm harm) { return static_cast<size_t>(harm); }

std::string OpKey(const Check& check) { return check.watched.op + " " + check.watched.source; }

bool IsState(const Check& check) {
  return check.watched.subject == Subject::kWeight || check.watched.subject == Subject::kState;
}

// An optimizer's op works on scratch tensors, so it is named after the state that goes bad next.
Check WithAName(const std::vector<Check>& checks, size_t cause) {
  Check named = checks[cause];
  const auto state = std::find_if(checks.begin() + cause, checks.end(), IsState);
  if (named.watched.phase == Phase::kUpdate && state != checks.end()) {
    named.site = state->site;
    named.watched.subject = state->watched.subject;
  }
  return named;
}

std::string Summarize(const std::string& name, const Check& cause, int64_t step) {
  const Watched& watched = cause.watched;
  std::string text = absl::StrFormat("%s is not finite at step %d", Quoted(name), step);
  if (!watched.uncounted) text += " (" + Describe(cause.counts) + ")";
  if (!watched.op.empty()) text += ", from " + watched.op;
  if (!watched.source.empty())
    text += (watched.op.empty() ? ", first read at " : " at ") + watched.source;
  return watched.facts.empty() ? text : text + ": " + watched.facts;
}

// Whether a module made its bad output. It did not if it was given a bad value, or if another
// module did damage during the call.
bool MadeItsOutput(const Trace& trace, const Diagnosis& diagnosis, size_t index,
                   absl::FunctionRef<bool(const Check&)> is_same_module) {
  const Check& output = trace.checks[index];
  if (output.watched.subject != Subject::kOutput || output.given != 0) return false;
  if (output.call_order == 0) return true;
  for (size_t i = index; i > 0 && trace.checks[i - 1].order >= output.call_order; --i) {
    if (diagnosis.harms[i - 1] == Harm::kDamage && !is_same_module(trace.checks[i - 1]))
      return false;
  }
  return true;
}

}  // namespace

uint32_t Watcher::AddSite(const std::string& name, Subject subject) {
  Site& site = sites_.emplace_back();
  site.name = RepairUtf8(name, kMaxTagBytes - 1);
  if (!CheckTag(site.name).ok()) site.name.insert(0, "_");
  site.subject = subject;
  // A quantization observer marks an empty range with infinities.
  if (subject == Subject::kBuffer && (name.ends_with("min_val") || name.ends_with("max_val")))
    site.from_start = kPosInf | kNegInf;
  heat_map_.AddPlace(site.name, subject);
  return sites_.size() - 1;
}

void Watcher::AddCheck(Trace& trace, Check check) {
  Site& site = sites_.at(check.site);
  if (check.at_start) site.from_start |= check.counts.kinds();
  check.from_start |= site.from_start;
  check.watched.subject = site.subject;
  check.watched.evaluating = check.evaluating;
  trace.checks.push_back(std::move(check));
}

Diagnosis Watcher::Preview(const Trace& trace, bool scaled) const {
  return Diagnose(trace.checks, scaled, [&](const Check& check) {
    const auto& familiar = sites_[check.site].familiar;
    const auto found = familiar.find(OpKey(check));
    return found == familiar.end() ? 0 : found->second;
  });
}

bool Watcher::HasNewCause(const Trace& trace, const Diagnosis& diagnosis) const {
  if (diagnosis.harm != Harm::kDamage)
    return diagnosis.skipped && scaler_skips_.is_one_short_of_a_stall();
  const Check& cause = trace.checks[*diagnosis.cause];
  return !state_is_bad_ && sites_[cause.site].health[At(Harm::kDamage)].occurrences == 0;
}

Watcher::Outcome Watcher::Judge(const Trace& trace, const Step& step, SaveEvidence save_evidence) {
  has_judged_ = true;
  if (!step.learning_rates.empty()) learning_rate_ = std::ranges::max(step.learning_rates);
  curves_.Add(step);
  const Diagnosis diagnosis = Preview(trace, step.scale.has_value());
  Outcome outcome = {
      .harm = diagnosis.harm,
      .skipped = diagnosis.skipped,
      .cause = "",
      .findings = {},
      .rows = heat_map_.Add(step.number, step.unix_seconds, heat_map_.ValuesOf(trace, diagnosis),
                            diagnosis.harm != Harm::kNone)};
  Reported reported = EndEarly(diagnosis.harm == Harm::kDamage, step, outcome);
  reported.resize(sites_.size());
  if (step.scale) FollowScaler(trace, diagnosis, step, save_evidence, outcome);
  if (diagnosis.harm != Harm::kDamage) lasting_cause_.reset();
  ReportChecks(trace, diagnosis, step, save_evidence, reported, outcome);
  // A rule may count bad steps in a row, so the cause is reported for as long as its damage lasts.
  if (lasting_cause_ && (reported[lasting_cause_->site] & 1U << At(Harm::kDamage)) == 0) {
    reported[lasting_cause_->site] |= 1U << At(Harm::kDamage);
    Report(*lasting_cause_, Harm::kDamage, step, outcome);
  }
  if (diagnosis.harm != Harm::kDamage && !diagnosis.skipped)
    FollowSizes(trace, step, save_evidence, outcome);
  FollowSkips(step, outcome);
  NoteFiniteSites(trace, reported, step, outcome);
  ++steps_;
  Sign(outcome.findings);
  return outcome;
}

Watcher::Outcome Watcher::JudgeApart(const Trace& trace, const Step& step,
                                     SaveEvidence save_evidence) {
  Outcome outcome;
  Reported reported(sites_.size());
  const auto report = [&](const Check& check, Harm harm) {
    if (std::exchange(reported[check.site], 1U << At(harm)) != 0) return;
    Report(check, harm, step, outcome);
    NoteApart(check.site, harm, check.evaluating);
  };
  const Diagnosis diagnosis = Preview(trace, /*scaled=*/false);
  const Check* known = diagnosis.harm == Harm::kDamage ? nullptr : KnownEvaluationCause(trace);
  outcome.harm = known != nullptr ? Harm::kContained : diagnosis.harm;
  if (known != nullptr) {
    report(*known, Harm::kContained);
  } else if (diagnosis.cause) {
    Check cause = trace.checks[*diagnosis.cause];
    cause.watched.made = !state_is_bad_;
    if (sites_[cause.site].health[At(outcome.harm)].occurrences < kMaxStreak)
      DescribeCause(cause, outcome.harm, trace, step, save_evidence, outcome);
    report(cause, outcome.harm);
    if (cause.blamed && outcome.harm == Harm::kContained) {
      for (const Check& check : trace.checks) sites_[check.site].evaluation_cause = cause;
    }
  }
  // Beside a cause, a harmless value was only handed on, and would open a second incident.
  for (size_t i = 0; i < trace.checks.size(); ++i) {
    if (outcome.harm == Harm::kNone || diagnosis.harms[i] == Harm::kDamage)
      report(trace.checks[i], diagnosis.harms[i]);
  }
  NoteCleanApart(trace, reported, step, outcome);
  Sign(outcome.findings);
  return outcome;
}

const Check* Watcher::KnownEvaluationCause(const Trace& trace) const {
  if (std::ranges::any_of(trace.checks, &Check::blamed)) return nullptr;
  for (const Check& check : trace.checks) {
    const std::optional<Check>& cause = sites_[check.site].evaluation_cause;
    const bool may_be_harmless =
        check.counts.kinds() == kNegInf || check.watched.subject == Subject::kInput;
    if (cause && !may_be_harmless &&
        sites_[cause->site].health[At(Harm::kContained)].occurrences > 0) {
      return &*cause;
    }
  }
  return nullptr;
}

void Watcher::NoteApart(uint32_t site, Harm harm, bool evaluating) {
  if (std::ranges::count(bad_apart_, site) == 0) bad_apart_.push_back(site);
  std::optional<Apart>& apart = sites_[site].apart[At(harm)];
  const uint64_t period = apart ? std::max(apart->period, steps_ - apart->bad_at) : steps_;
  apart = {.evaluating = evaluating,
           .has_been_clean = false,
           .bad_at = steps_,
           .period = std::max(period, kLeastPeriod)};
}

void Watcher::NoteWhere(const Check& check, Harm harm) {
  if (check.evaluating && harm != Harm::kDamage) {
    NoteApart(check.site, harm, /*evaluating=*/true);
  } else {
    sites_[check.site].apart[At(harm)].reset();
  }
}

void Watcher::NoteCleanApart(const Trace& trace, const Reported& reported, const Step& step,
                             Outcome& outcome) {
  const bool is_evaluation = std::ranges::all_of(trace.checks, &Check::evaluating);
  for (const uint32_t number : bad_apart_) {
    Site& site = sites_[number];
    if (number >= reported.size() || reported[number] != 0) continue;
    for (const Harm harm : kHarms) {
      std::optional<Apart>& apart = site.apart[At(harm)];
      TagHealth& health = site.health[At(harm)];
      if (!apart || health.occurrences == 0) continue;
      // A replay's site is checked only when it is bad, so a call with no harm speaks for it.
      const bool is_clean = HasMagnitude(trace, number) ||
                            (apart->evaluating && is_evaluation && outcome.harm == Harm::kNone);
      if (!is_clean) continue;
      apart->has_been_clean |= steps_ > apart->bad_at;
      if (steps_ > 0) continue;
      // With no training, the calls themselves count. Their steps need not rise.
      const int64_t next = std::min(health.steps.highest, INT64_MAX - 1) + 1;
      if (auto finding =
              Track(health, {.counts = {}, .order = step.order}, next, step.unix_seconds))
        outcome.findings.push_back(Recovery(site, harm, *std::move(finding), step));
    }
  }
}

bool Watcher::MayRecover(const Site& site, Harm harm) const {
  const std::optional<Apart>& apart = site.apart[At(harm)];
  return !apart || site.health[At(harm)].occurrences == 0 || apart->has_been_clean ||
         steps_ - apart->bad_at > 2 * apart->period;
}

std::vector<TaggedFinding> Watcher::JudgeEarly(const Trace& trace, const Step& step,
                                               SaveEvidence save_evidence) {
  const Diagnosis diagnosis = Preview(trace, step.scale.has_value());
  if (early_) return early_->outcome.findings;  // For another tag, which may have another rule.
  if (diagnosis.harm != Harm::kDamage || !HasNewCause(trace, diagnosis)) return {};
  has_judged_ = true;
  Early& early = early_.emplace(Early{.outcome = {},
                                      .reported = Reported(sites_.size()),
                                      .sites_before = sites_,
                                      .evidence_saved_before = evidence_saved_});
  ReportChecks(trace, diagnosis, step, save_evidence, early.reported, early.outcome);
  Sign(early.outcome.findings);
  return early.outcome.findings;
}

Watcher::Reported Watcher::EndEarly(bool damaged, const Step& step, Outcome& outcome) {
  std::optional<Early> early = std::exchange(early_, std::nullopt);
  if (!early) return {};
  if (damaged) {
    outcome.cause = early->outcome.cause;
    outcome.findings = std::move(early->outcome.findings);
    return early->reported;
  }
  for (size_t number = 0; number < early->reported.size(); ++number) {
    Site& site = sites_[number];
    for (const Harm harm : kHarms) {
      const TagHealth& before = early->sites_before[number].health[At(harm)];
      if (before.occurrences == 0 && site.health[At(harm)].occurrences > 0) {
        Finding recovered;
        recovered.recovered = true;
        recovered.attempt = site.health[At(harm)].attempt;
        outcome.findings.push_back(Recovery(site, harm, recovered, step));
      }
      site.health[At(harm)] = before;
    }
  }
  // Real damage should still get its evidence, but a job that often discards a loss must not fill
  // its disk.
  if (!std::exchange(has_taken_back_, true)) evidence_saved_ = early->evidence_saved_before;
  return {};
}

void Watcher::ReportChecks(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                           SaveEvidence save_evidence, Reported& reported, Outcome& outcome) {
  const bool damaged = diagnosis.harm == Harm::kDamage;
  const bool with_loss = std::ranges::any_of(
      trace.checks, [](const Check& check) { return check.watched.subject == Subject::kLoss; });
  const bool began_bad = diagnosis.cause && WasBadFromStart(trace.checks[*diagnosis.cause]);
  bool state_is_bad = false;
  for (size_t i = 0; i < trace.checks.size(); ++i) {
    const Harm harm = diagnosis.harms[i];
    const bool is_cause = i == diagnosis.cause && harm != Harm::kNone;
    Check check = is_cause ? WithAName(trace.checks, i) : trace.checks[i];
    Site& site = sites_[check.site];
    if (!damaged) site.familiar[OpKey(check)] |= check.counts.kinds();
    state_is_bad |= harm == Harm::kDamage && IsState(check);
    const bool is_op = check.watched.subject == Subject::kInner && !check.watched.op.empty();
    if ((is_op && !is_cause) || (reported[check.site] & 1U << At(harm)) != 0) continue;
    reported[check.site] |= 1U << At(harm);
    // A harmless value would only open a second incident for the same step or the same tensor.
    if (harm == Harm::kNone && (damaged || reported[check.site] != 1U << At(harm))) continue;

    check.watched.with_loss = with_loss;
    const auto is_same_module = [&](const Check& other) {
      return sites_[other.site].name == site.name;
    };
    // Once the weights are bad, every module seems to make NaN.
    check.watched.made =
        !state_is_bad_ && !check.watched.exchanged &&
        (is_cause || (!began_bad && MadeItsOutput(trace, diagnosis, i, is_same_module)));
    if (is_cause) {
      DescribeCause(check, harm, trace, step, save_evidence, outcome);
      if (damaged && (check.blamed || !lasting_cause_)) lasting_cause_ = check;
    }
    if (lasting_cause_ && lasting_cause_->site == check.site)
      check.watched = lasting_cause_->watched;
    Report(check, harm, step, outcome);
    NoteWhere(check, harm);
  }
  state_is_bad_ = state_is_bad;
}

void Watcher::DescribeCause(Check& cause, Harm harm, const Trace& trace, const Step& step,
                            SaveEvidence save_evidence, Outcome& outcome) {
  Watched& watched = cause.watched;
  // Only the rank on which the damage began has the batch that matters.
  if (!watched.exchanged && !std::exchange(evidence_saved_[At(harm)], true))
    watched.evidence = RepairUtf8(save_evidence());
  if (sites_[cause.site].health[At(harm)].occurrences < kMaxStreak) {
    watched.lead_up = LeadUpToHarm(Histories(trace, step.number));
    const std::vector<Past> pasts = Pasts();
    watched.divergence = Divergence(pasts);
    const auto has_not_grown = [](const Past& past) {
      const std::vector<Sample>& recent = past.growth.recent;
      const Subject subject = past.growth.subject;
      return (subject != Subject::kWeight && subject != Subject::kOutput) ||
             recent.back().value <= std::max(2 * recent.front().value, 1.0);
    };
    watched.was_steady = steps_ > 2 && !pasts.empty() && !watched.divergence &&
                         std::ranges::all_of(pasts, has_not_grown);
  }
  watched.learning_rate = learning_rate_;
  watched.replay = step.replay;
  const bool came_in = watched.phase == Phase::kInput && (cause.blamed || watched.is_data);
  if (watched.op.empty() && !came_in && !cause.at_start)
    watched.note = by_flags_ ? AsFlags(step.note) : step.note;
  if (WasBadFromStart(cause) && sites_[cause.site].first_magnitude) {
    watched.facts = "it was finite until a load, or a write that the watch did not see";
  } else if (WasBadFromStart(cause)) {
    watched.phase = Phase::kInput;
    watched.fault = Fault::kBadFromStart;
    watched.facts = cause.at_start ? "it was not finite before the first step"
                                   : "it was not finite when it was loaded or initialized";
  }
  if (outcome.cause.empty()) outcome.cause = Summarize(sites_[cause.site].name, cause, step.number);
}

void Watcher::NoteFiniteSites(const Trace& trace, const Reported& reported, const Step& step,
                              Outcome& outcome) {
  for (uint32_t number = 0; number < reported.size(); ++number) {
    Site& site = sites_[number];
    const double magnitude = HasMagnitude(trace, number) ? trace.magnitudes[number] : -1;
    if (magnitude >= 0) {
      site.finite_at = steps_;
      if (!site.first_magnitude) site.first_magnitude = {.step = step.number, .value = magnitude};
    }
    for (const Harm harm : kHarms) {
      // Some sites are checked only on a bad step, so a site that was not checked counts as finite.
      TagHealth& health = site.health[At(harm)];
      const bool has_value = harm == Harm::kDamage && magnitude >= 0;
      if ((reported[number] & 1U << At(harm)) != 0 || (health.occurrences == 0 && !has_value))
        continue;
      // A copy of the weights is the same tensor, whoever checks it.
      if (has_value) site.apart[At(harm)].reset();
      if (!MayRecover(site, harm)) continue;
      const Reading finite = {.counts = {}, .value = std::max(magnitude, 0.0), .order = step.order};
      if (auto finding = Track(health, finite, step.number, step.unix_seconds))
        outcome.findings.push_back(Recovery(site, harm, *std::move(finding), step));
    }
  }
}

void Watcher::Report(const Check& check, Harm harm, const Step& step, Outcome& outcome) {
  Site& site = sites_[check.site];
  std::optional<Finding> finding =
      Track(site.health[At(harm)], {.counts = check.counts, .order = check.order}, step.number,
            step.unix_seconds, step.attempt);
  if (!finding) return;
  const TagHealth& magnitudes = site.health[At(Harm::kDamage)];
  const bool is_stale = steps_ - site.finite_at > kRecentSteps + finding->occurrences;
  finding->recent = is_stale ? std::vector<Sample>() : RecentValues(magnitudes);
  finding->timing.finite_after_order = magnitudes.finite_step_before.after_order;
  finding->timing.finite_after_unix_seconds = magnitudes.finite_step_before.unix_seconds;
  finding->harm = harm;
  finding->watched = check.watched;
  outcome.findings.push_back({.tag = site.name,
                              .step = step.number,
                              .unix_seconds = step.unix_seconds,
                              .finding = *std::move(finding)});
}

uint32_t Watcher::NextNumber() {
  static std::atomic<uint32_t> latest = 0;
  return ++latest;
}

void Watcher::Sign(std::vector<TaggedFinding>& findings) const {
  for (TaggedFinding& tagged : findings) {
    tagged.finding.watch = number_;
    if (std::optional<Watched>& watched = tagged.finding.watched) {
      watched->framework = framework_;
      watched->by_flags = by_flags_;
    }
  }
}

TaggedFinding Watcher::Recovery(const Site& site, Harm harm, Finding finding, const Step& step) {
  finding.harm = harm;
  finding.watched.emplace().subject = site.subject;
  return {.tag = site.name,
          .step = step.number,
          .unix_seconds = step.unix_seconds,
          .finding = std::move(finding)};
}

void Watcher::FollowScaler(const Trace& trace, const Diagnosis& diagnosis, const Step& step,
                           SaveEvidence save_evidence, Outcome& outcome) {
  if (!diagnosis.skipped) return scaler_skips_.NotSkipped(step, outcome.findings);
  const Check& cause = trace.checks[*diagnosis.cause];
  scaler_skips_.Skipped(step, cause, sites_[cause.site].name, save_evidence, outcome.findings);
}

void Watcher::FollowSizes(const Trace& trace, const Step& step, SaveEvidence save_evidence,
                          Outcome& outcome) {
  std::optional<TaggedFinding> spike = spikes_.Follow(step, save_evidence);
  if (!spike) return;
  skip_counter_.Report(outcome.findings);  // The skips so far belong to the previous spike.
  spike->finding.watched->lead_up = LeadUpToSpike(Histories(trace, step.number));
  outcome.findings.push_back(*std::move(spike));
}

void Watcher::FollowSkips(const Step& step, Outcome& outcome) {
  if (step.dropped.total() == 0) {
    if (step.updated) skip_counter_.Updated(step.number, step.unix_seconds, outcome.findings);
    return;
  }
  TaggedFinding cause = {
      .tag = "", .step = step.number, .unix_seconds = step.unix_seconds, .finding = {}};
  cause.finding.attempt = step.attempt;
  if (lasting_cause_) {
    cause.tag = sites_[lasting_cause_->site].name;
    cause.finding.counts = lasting_cause_->counts;
    cause.finding.watched = lasting_cause_->watched;
  }
  skip_counter_.Dropped(step.dropped, cause, outcome.findings);
}

std::vector<TaggedFinding> Watcher::UnreportedSkips() {
  std::vector<TaggedFinding> findings;
  skip_counter_.Report(findings);
  Sign(findings);
  return findings;
}

std::vector<Growth> Watcher::Histories(const Trace& trace, int64_t step) const {
  std::vector<Growth> histories;
  for (uint32_t number = 0; number < sites_.size(); ++number) {
    const Site& site = sites_[number];
    std::vector<Sample> recent = RecentValues(site.health[At(Harm::kDamage)]);
    if (HasMagnitude(trace, number))
      recent.push_back({.step = step, .value = trace.magnitudes[number]});
    histories.push_back({.name = site.name, .subject = site.subject, .recent = std::move(recent)});
  }
  return histories;
}

std::vector<Past> Watcher::Pasts() const {
  std::vector<Past> pasts;
  for (const Site& site : sites_) {
    std::vector<Sample> recent = RecentValues(site.health[At(Harm::kDamage)]);
    if (!site.first_magnitude || recent.empty()) continue;
    pasts.push_back(
        {.first = *site.first_magnitude,
         .growth = {.name = site.name, .subject = site.subject, .recent = std::move(recent)}});
  }
  return pasts;
}

Watcher::Outcome Watcher::Finish(const Step& step) {
  curves_.EndInterval();
  Outcome outcome;
  outcome.rows = heat_map_.Finish();
  outcome.findings = UnreportedSkips();
  for (Site& site : sites_) {
    for (const Harm harm : kHarms) {
      if (auto finding = RecoverIfFinite(site.health[At(harm)])) {
        outcome.findings.push_back(Recovery(site, harm, *std::move(finding), step));
      }
    }
  }
  Sign(outcome.findings);
  return outcome;
}

}  // namespace summaryd
