#include "runtime/watch/diagnosis.h"

#include <algorithm>

namespace summaryd {
namespace {

using Familiar = absl::FunctionRef<unsigned(const Sighting&)>;
using enum Subject;

bool Is(const Sighting& sighting, Subject subject) { return sighting.watched.subject == subject; }

bool OnlyNegInf(const Sighting& sighting) { return sighting.counts.kinds() == kNegInf; }

bool IsGradient(const Sighting& sighting) { return sighting.watched.phase == Phase::kBackward; }

bool IsOp(const Sighting& sighting) { return Is(sighting, kInner) && !sighting.watched.op.empty(); }

// Zeros and -Inf, or a buffer, which may be filled at its first use.
bool IsPlainMask(const Sighting& sighting) {
  if (!OnlyNegInf(sighting)) return false;
  return Is(sighting, kBuffer) ||
         (sighting.watched.op.empty() && sighting.magnitude == 0 && sighting.counts.finite() > 0 &&
          (Is(sighting, kInput) || Is(sighting, kInner)));
}

// The kinds that it holds on purpose, as a mask or a sentinel does.
unsigned Intended(const Sighting& sighting) {
  if (IsPlainMask(sighting)) return kNegInf;
  return sighting.from_start & (Is(sighting, kWeight) ? kNegInf : kNegInf | kPosInf);
}

bool OnlyPassesOn(const Sighting& sighting) {
  return Is(sighting, kOutput) && (sighting.counts.kinds() & ~sighting.given) == 0;
}

bool IsDamage(const Sighting& sighting, bool scaled) {
  if (Is(sighting, kLoss)) return true;
  if (Is(sighting, kGradient)) return !scaled;
  return (Is(sighting, kWeight) || Is(sighting, kState) || Is(sighting, kBuffer)) &&
         !IsPlainMask(sighting) && (sighting.counts.kinds() & ~sighting.from_start) != 0;
}

// The first NaN that a module let out, if it made that from clean inputs.
std::optional<size_t> FindContained(std::span<const Sighting> sightings) {
  bool handed_in = false;
  for (size_t i = 0; i < sightings.size(); ++i) {
    const Sighting& sighting = sightings[i];
    const bool visible =
        Is(sighting, kOutput) || (Is(sighting, kInner) && sighting.watched.op.empty());
    handed_in |=
        !visible && sighting.watched.op.empty() && !IsGradient(sighting) && sighting.counts.nan > 0;
    if (!visible || sighting.counts.nan == 0 || sighting.given != 0) continue;
    // What is made between modules may come from anything that was handed in.
    if (Is(sighting, kInner) && handed_in) continue;
    // The op that made it, if ops are traced.
    for (size_t after = i; after > 0 && IsOp(sightings[after - 1]); --after) {
      if (sightings[after - 1].counts.nan > 0) return after - 1;
    }
    return i;
  }
  return std::nullopt;
}

// Follows a value back through those that passed it on, though they have held it harmlessly before.
// Nothing if it comes from a mask.
std::optional<size_t> TraceBack(std::span<const Sighting> sightings, size_t last) {
  size_t at = last;
  const unsigned kinds = sightings[last].counts.kinds();
  const auto holds_it = [&](size_t i) {
    return !sightings[i].evaluating &&
           (sightings[i].counts.kinds() & ~Intended(sightings[i]) & kinds) != 0;
  };
  for (size_t i = last; i-- > 0 && OnlyPassesOn(sightings[at]);) {
    if (holds_it(i)) at = i;
  }
  if (kinds == kNegInf && OnlyPassesOn(sightings[at])) return std::nullopt;
  return at != last && at > 0 && IsOp(sightings[at - 1]) && holds_it(at - 1) ? at - 1 : at;
}

// Among `suspects`, in execution order.
size_t PickCause(std::span<const Sighting> sightings, std::span<const size_t> suspects) {
  // A bad input may be a missing label, and -Inf may be a mask. Neither is to blame if the next
  // trouble starts from clean inputs.
  const auto later = std::ranges::find_if(
      suspects, [&](size_t i) { return !Is(sightings[i], kInput) && !OnlyNegInf(sightings[i]); });
  if (later != suspects.end()) {
    const Sighting& next = sightings[*later];
    const bool clean = next.given == 0 && (Is(next, kOutput) || !next.watched.op.empty());
    // The slope of log(0) is bad because its value was.
    const bool follows =
        IsGradient(next) && std::any_of(suspects.begin(), later, [&](size_t i) {
          return Is(sightings[i], kLoss) || sightings[i].watched.op == next.watched.op;
        });
    if (clean && !follows) return *later;
  }
  for (const size_t suspect : suspects) {
    if (const std::optional<size_t> origin = TraceBack(sightings, suspect)) return *origin;
  }
  return suspects.front();
}

}  // namespace

Diagnosis Diagnose(std::span<const Sighting> sightings, bool scaled, Familiar familiar) {
  Diagnosis diagnosis;
  diagnosis.harms.assign(sightings.size(), Harm::kNone);
  diagnosis.skipped = scaled && std::ranges::any_of(sightings, [](const Sighting& sighting) {
                        return Is(sighting, kGradient);
                      });
  const bool damaged = std::ranges::any_of(
      sightings, [&](const Sighting& sighting) { return IsDamage(sighting, scaled); });

  // What is new in this step.
  std::vector<size_t> suspects;
  for (size_t i = 0; i < sightings.size(); ++i) {
    const Sighting& sighting = sightings[i];
    const unsigned usual = familiar(sighting) | Intended(sighting);
    const bool is_new = (sighting.counts.kinds() & ~usual) != 0 && !sighting.evaluating;
    const bool thrown_away = scaled && IsGradient(sighting);
    if (IsDamage(sighting, scaled) || (is_new && !(damaged && thrown_away)) ||
        (!damaged && thrown_away)) {
      suspects.push_back(i);
    }
  }
  if (damaged) {
    diagnosis.harm = Harm::kDamage;
    diagnosis.cause = PickCause(sightings, suspects);
    diagnosis.harms[*diagnosis.cause] = Harm::kDamage;
    for (const size_t i : suspects) {
      if (i >= *diagnosis.cause && (!Is(sightings[i], kInput) || i == *diagnosis.cause)) {
        diagnosis.harms[i] = Harm::kDamage;
      }
    }
  } else if (const std::optional<size_t> made = FindContained(sightings)) {
    diagnosis.harm = diagnosis.harms[*made] = Harm::kContained;
    diagnosis.cause = made;
  } else if (diagnosis.skipped) {
    diagnosis.cause = PickCause(sightings, suspects);
  }
  return diagnosis;
}

}  // namespace summaryd
