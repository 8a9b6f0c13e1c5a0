#pragma once

#include "runtime/watch/trace.h"

namespace summaryd {

// A check of 8 values, of which one is bad for each bit of `kinds`.
inline Check CheckOf(Subject subject, unsigned kinds = kNan, unsigned given = 0) {
  using enum Subject;
  Check check;
  check.counts = {.nan = kinds & kNan,
                  .pos_inf = (kinds & kPosInf) / kPosInf,
                  .neg_inf = (kinds & kNegInf) / kNegInf,
                  .size = 8};
  check.magnitude = 1;
  check.given = given;
  check.watched.subject = subject;
  check.watched.phase = Phase::kForward;
  if (subject == kInput) check.watched.phase = Phase::kInput;
  if (subject == kLoss) check.watched.phase = Phase::kLoss;
  if (subject == kFlow || subject == kGradient) check.watched.phase = Phase::kBackward;
  if (subject == kWeight || subject == kState) check.watched.phase = Phase::kUpdate;
  return check;
}

template <typename Value>
Check With(Check check, Value Check::* field, std::type_identity_t<Value> value) {
  check.*field = value;
  return check;
}

}  // namespace summaryd
