#include "runtime/watch/diagnosis.h"

#include <algorithm>

namespace summaryd {
namespace {

using Familiar = absl::FunctionRef<unsigned(const Sighting&)>;
using enum Subject;

bool Is(const Sighting& sighting, Subject subject) { return sighting.watched.subject == subject; }

bool OnlyNegInf(const Sighting& sighting) { return sighting.counts.kinds() == kNegInf; }

bool IsGradient(const Sighting& sighting) { return sighting.watched.phase == Phase::kBackward; }

// Zeros and -Inf, or a buffer, which may be filled at its first use.
bool IsPlainMask(const Sighting& sighting) {
  return OnlyNegInf(sighting) && sighting.watched.op.empty() &&
         (Is(sighting, kBuffer) || (sighting.magnitude == 0 && sighting.counts.finite() > 0 &&
                                    (Is(sighting, kInput) || Is(sighting, kInner))));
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
    for (size_t op = i;
         op-- > 0 && Is(sightings[op], kInner) && !sightings[op].watched.op.empty();) {
      if (sightings[op].counts.nan > 0) return op;
    }
    return i;
  }
  return std::nullopt;
}

// Among `suspects`, in execution order.
size_t PickCause(std::span<const Sighting> sightings, std::span<const size_t> suspects) {
  const auto clean_start = [&](size_t i) {
    const Sighting& sighting = sightings[i];
    return !IsGradient(sighting) && sighting.given == 0 &&
           (Is(sighting, kOutput) || !sighting.watched.op.empty());
  };
  // A bad input may be a missing label, and -Inf may be a mask. Neither is to blame if the next
  // trouble starts from clean inputs.
  const auto later = std::ranges::find_if(
      suspects, [&](size_t i) { return !Is(sightings[i], kInput) && !OnlyNegInf(sightings[i]); });
  return later != suspects.end() && clean_start(*later) ? *later : suspects.front();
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
    const unsigned usual = familiar(sighting) | (sighting.from_start & ~kNan);
    const bool is_new =
        (sighting.counts.kinds() & ~usual) != 0 && !IsPlainMask(sighting) && !sighting.evaluating;
    const bool thrown_away = scaled && IsGradient(sighting);
    if (IsDamage(sighting, scaled) || (is_new && !(damaged && thrown_away)) ||
        (!damaged && thrown_away)) {
      suspects.push_back(i);
    }
  }
  if (damaged) {
    diagnosis.harm = Harm::kDamage;
    diagnosis.cause = PickCause(sightings, suspects);
    for (const size_t i : suspects) {
      if (i >= *diagnosis.cause && !(Is(sightings[i], kInput) && i > *diagnosis.cause)) {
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
