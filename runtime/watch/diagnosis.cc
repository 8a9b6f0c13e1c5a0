#include "runtime/watch/diagnosis.h"

#include <algorithm>

namespace summaryd {
namespace {

using Familiar = absl::FunctionRef<unsigned(const Check&)>;
using enum Subject;

bool Is(const Check& check, Subject subject) { return check.watched.subject == subject; }

bool OnlyNegInf(const Check& check) { return check.counts.kinds() == kNegInf; }

bool IsGradient(const Check& check) { return check.watched.phase == Phase::kBackward; }

bool IsOp(const Check& check) { return Is(check, kInner) && !check.watched.op.empty(); }

// A mask is a tensor of zeros and -Inf, or any buffer whose only bad values are -Inf. Such a buffer
// may be filled at its first use, and so need not hold them from the start.
bool IsPlainMask(const Check& check) {
  if (!OnlyNegInf(check)) return false;
  return Is(check, kBuffer) ||
         (check.watched.op.empty() && check.magnitude == 0 && check.counts.finite() > 0 &&
          (Is(check, kInput) || Is(check, kInner)));
}

// Returns the kinds of value that the tensor holds on purpose, as a mask or a sentinel does.
unsigned Intended(const Check& check) {
  if (IsPlainMask(check)) return kNegInf;
  return check.from_start & (Is(check, kWeight) ? kNegInf : kNegInf | kPosInf);
}

bool OnlyPassesOn(const Check& check) {
  return Is(check, kOutput) && (check.counts.kinds() & ~check.given) == 0;
}

bool IsDamage(const Check& check, bool scaled) {
  if (check.fatal) return true;
  // An evaluation changes nothing, whatever its loss is and whichever weight it blames.
  if (check.evaluating && (check.blamed || Is(check, kLoss))) return false;
  if (Is(check, kLoss)) return true;
  if (Is(check, kGradient)) return !scaled;
  return (Is(check, kWeight) || Is(check, kState) || Is(check, kBuffer)) && !IsPlainMask(check) &&
         (check.counts.kinds() & ~check.from_start) != 0;
}

std::optional<size_t> FindBlamed(std::span<const Check> checks) {
  const auto blamed = std::ranges::find_if(checks, &Check::blamed);
  return blamed == checks.end() ? std::nullopt : std::optional<size_t>(blamed - checks.begin());
}

// Finds the first NaN that a module made from finite inputs, or what spoiled an evaluation.
std::optional<size_t> FindContained(std::span<const Check> checks) {
  const std::optional<size_t> blamed = FindBlamed(checks);
  if (blamed && checks[*blamed].evaluating) return blamed;
  bool handed_in = false;
  for (size_t i = 0; i < checks.size(); ++i) {
    const Check& check = checks[i];
    if (Is(check, kLoss)) return i;
    const bool visible = Is(check, kOutput) || (Is(check, kInner) && check.watched.op.empty());
    handed_in |= !visible && check.watched.op.empty() && !IsGradient(check) && check.counts.nan > 0;
    if (!visible || check.counts.nan == 0 || check.given != 0) continue;
    // A NaN that is seen between two modules may come from any earlier bad input or weight.
    if (Is(check, kInner) && handed_in) continue;
    // If ops are checked, blame the op that made the NaN.
    for (size_t after = i; after > 0 && IsOp(checks[after - 1]); --after) {
      if (checks[after - 1].counts.nan > 0) return after - 1;
    }
    return i;
  }
  return std::nullopt;
}

// Follows a bad value back through the modules that passed it on, to the tensor that made it. That
// tensor may have held such values on harmless steps. Returns nothing if the value is a mask's.
std::optional<size_t> TraceBack(std::span<const Check> checks, size_t last) {
  size_t at = last;
  const unsigned kinds = checks[last].counts.kinds();
  const auto holds_it = [&](size_t i) {
    return !checks[i].evaluating && (checks[i].counts.kinds() & ~Intended(checks[i]) & kinds) != 0;
  };
  for (size_t i = last; i-- > 0 && OnlyPassesOn(checks[at]);) {
    if (holds_it(i)) at = i;
  }
  if (kinds == kNegInf && OnlyPassesOn(checks[at])) return std::nullopt;
  return at != last && at > 0 && IsOp(checks[at - 1]) && holds_it(at - 1) ? at - 1 : at;
}

// Picks the first cause among `suspects`, which are indexes in execution order.
size_t PickCause(std::span<const Check> checks, std::span<const size_t> suspects) {
  if (const std::optional<size_t> blamed = FindBlamed(checks)) return *blamed;
  // A bad input may be a missing label, and -Inf may be a mask. Neither is to blame if the next
  // trouble starts from clean inputs.
  const auto later = std::ranges::find_if(
      suspects, [&](size_t i) { return !Is(checks[i], kInput) && !OnlyNegInf(checks[i]); });
  if (later != suspects.end()) {
    const Check& next = checks[*later];
    const bool clean = next.given == 0 && (Is(next, kOutput) || !next.watched.op.empty());
    // The gradient of log(0) is bad only because its forward value was.
    const bool follows = IsGradient(next) && std::any_of(suspects.begin(), later, [&](size_t i) {
                           return Is(checks[i], kLoss) || checks[i].watched.op == next.watched.op;
                         });
    if (clean && !follows) return *later;
  }
  for (const size_t suspect : suspects) {
    if (const std::optional<size_t> origin = TraceBack(checks, suspect)) return *origin;
  }
  return suspects.front();
}

}  // namespace

bool WasBadFromStart(const Check& check) {
  const bool came_in =
      check.blamed && check.watched.op.empty() && check.watched.phase == Phase::kInput;
  return check.at_start || (came_in && (Is(check, kWeight) || Is(check, kBuffer)));
}

Diagnosis Diagnose(std::span<const Check> checks, bool scaled, Familiar familiar) {
  Diagnosis diagnosis;
  diagnosis.harms.assign(checks.size(), Harm::kNone);
  diagnosis.skipped = scaled && std::ranges::any_of(checks, [](const Check& check) {
                        return Is(check, kGradient);
                      });
  const bool damaged =
      std::ranges::any_of(checks, [&](const Check& check) { return IsDamage(check, scaled); });

  // The suspects are the damage, and the bad values that are new in this step.
  std::vector<size_t> suspects;
  for (size_t i = 0; i < checks.size(); ++i) {
    const Check& check = checks[i];
    const unsigned usual = familiar(check) | Intended(check);
    const bool is_new = (check.counts.kinds() & ~usual) != 0 && !check.evaluating;
    const bool thrown_away = scaled && IsGradient(check);
    if (IsDamage(check, scaled) || (is_new && !(damaged && thrown_away)) ||
        (!damaged && thrown_away)) {
      suspects.push_back(i);
    }
  }
  if (damaged) {
    diagnosis.harm = Harm::kDamage;
    diagnosis.cause = PickCause(checks, suspects);
    diagnosis.harms[*diagnosis.cause] = Harm::kDamage;
    for (const size_t i : suspects) {
      if (i >= *diagnosis.cause && (!Is(checks[i], kInput) || i == *diagnosis.cause)) {
        diagnosis.harms[i] = Harm::kDamage;
      }
    }
  } else if (const std::optional<size_t> made = FindContained(checks)) {
    diagnosis.cause = FindBlamed(checks).value_or(*made);
    diagnosis.harm = diagnosis.harms[*diagnosis.cause] = Harm::kContained;
  } else if (diagnosis.skipped) {
    diagnosis.cause = PickCause(checks, suspects);
  }
  return diagnosis;
}

}  // namespace summaryd
