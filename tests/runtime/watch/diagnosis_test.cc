#include "runtime/watch/diagnosis.h"

#include <gtest/gtest.h>

#include "tests/runtime/watch/checks.h"

namespace summaryd {
namespace {

struct DiagnosisCase {
  const char* name;
  std::vector<Check> checks;
  Harm harm;
  std::optional<size_t> cause;
  bool scaled = false;
  unsigned familiar_outputs = 0;
};

std::vector<DiagnosisCase> DiagnosisCases() {
  using enum Subject;
  using enum Harm;
  const Check loss = CheckOf(kLoss);
  const Check mask = With(CheckOf(kInput, kNegInf), &Check::magnitude, 0);
  const Check made = CheckOf(kOutput);
  const Check passed = CheckOf(kOutput, kNan, kNan);
  const Check gradient = CheckOf(kGradient, kPosInf);
  return {
      {.name = "a healthy step", .checks = {}, .harm = kNone, .cause = {}},
      {.name = "a mask",
       .checks = {mask, CheckOf(kOutput, kNegInf, kNegInf)},
       .harm = kNone,
       .cause = {}},
      {.name = "a missing label", .checks = {CheckOf(kInput)}, .harm = kNone, .cause = {}},
      {.name = "a NaN that is scrubbed", .checks = {made}, .harm = kContained, .cause = 0},
      {.name = "bad data", .checks = {CheckOf(kInput), passed, loss}, .harm = kDamage, .cause = 0},
      {.name = "a layer", .checks = {made, passed, loss}, .harm = kDamage, .cause = 0},
      {.name = "a layer beside a mask", .checks = {mask, made, loss}, .harm = kDamage, .cause = 1},
      {.name = "a layer beside a missing label",
       .checks = {CheckOf(kInput), made, loss},
       .harm = kDamage,
       .cause = 1},
      {.name = "the loss beside a mask", .checks = {mask, loss}, .harm = kDamage, .cause = 1},
      {.name = "the loss beside a familiar NaN",
       .checks = {made, loss},
       .harm = kDamage,
       .cause = 1,
       .familiar_outputs = kNan},
      {.name = "the loss beside an evaluation",
       .checks = {With(made, &Check::evaluating, true), loss},
       .harm = kDamage,
       .cause = 1},
      {.name = "the backward pass",
       .checks = {CheckOf(kFlow), gradient},
       .harm = kDamage,
       .cause = 0},
      {.name = "a scaler's skip",
       .checks = {CheckOf(kFlow), gradient},
       .harm = kNone,
       .cause = 0,
       .scaled = true},
      {.name = "a loss under a scaler",
       .checks = {loss, gradient},
       .harm = kDamage,
       .cause = 0,
       .scaled = true},
      {.name = "optimizer state",
       .checks = {CheckOf(kState, kPosInf)},
       .harm = kDamage,
       .cause = 0},
      {.name = "a buffer", .checks = {CheckOf(kBuffer, kPosInf)}, .harm = kDamage, .cause = 0},
      {.name = "a mask buffer that is filled late",
       .checks = {CheckOf(kBuffer, kNegInf)},
       .harm = kNone,
       .cause = {}},
      {.name = "a sentinel",
       .checks = {With(CheckOf(kBuffer, kPosInf), &Check::from_start, kPosInf)},
       .harm = kNone,
       .cause = {}},
      {.name = "a replay's blame",
       .checks = {made, With(CheckOf(kInner), &Check::blamed, true), loss},
       .harm = kDamage,
       .cause = 1},
      {.name = "a crash",
       .checks = {With(CheckOf(kInner), &Check::fatal, true)},
       .harm = kDamage,
       .cause = 0},
  };
}

TEST(DiagnosisTest, GradesEachStepAndFindsItsCause) {
  for (const DiagnosisCase& test : DiagnosisCases()) {
    const Diagnosis diagnosis = Diagnose(test.checks, test.scaled, [&](const Check& check) {
      return check.watched.subject == Subject::kOutput ? test.familiar_outputs : 0;
    });
    EXPECT_EQ(diagnosis.harm, test.harm) << test.name;
    EXPECT_EQ(diagnosis.cause, test.cause) << test.name;
    EXPECT_EQ(diagnosis.skipped, test.scaled) << test.name;
    if (test.cause) {
      EXPECT_EQ(diagnosis.harms.at(*test.cause), test.harm) << test.name;
    }
  }
}

}  // namespace
}  // namespace summaryd
