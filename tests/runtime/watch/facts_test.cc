#include "runtime/watch/facts.h"

#include <gtest/gtest.h>

namespace summaryd {
namespace {

struct FactsCase {
  const char* op;
  Counts made;
  std::vector<std::pair<double, double>> ranges;
  Fault fault;
  const char* text;
  bool backward = false;
  bool took_mask = false;
  bool ends_in_count = false;
};

TEST(FactsTest, SaysWhatTheOperandsWere) {
  using enum Fault;
  const Counts nan = {.nan = 3, .size = 8};
  const Counts inf = {.pos_inf = 1, .size = 8};
  const std::vector<FactsCase> cases = {
      {.op = "log",
       .made = nan,
       .ranges = {{-0.002, -0.001}},
       .fault = kNegativeArgument,
       .text = "log of 3 values below 0, the least -0.002"},
      {.op = "log",
       .made = {.neg_inf = 2, .size = 8},
       .ranges = {{0, 0}},
       .fault = kLogOfZero,
       .text = "log of 2 values equal to 0"},
      {.op = "acos",
       .made = nan,
       .ranges = {{-1.5, 1.25}},
       .fault = kOutsideUnitRange,
       .text = "acos of 3 values not inside -1 to 1, the farthest -1.5"},
      {.op = "div",
       .made = nan,
       .ranges = {{0, 0}, {0, 0}},
       .fault = kDivisionByZero,
       .text = "0 divided by 0 at 3 places"},
      {.op = "div",
       .made = inf,
       .ranges = {{1e30, 1e30}, {1e-20, 1e-20}},
       .fault = kOverflow,
       .text = "div of values as large as 1e+30 overflows float32"},
      {.op = "exp",
       .made = inf,
       .ranges = {{100, 100}},
       .fault = kExpOverflow,
       .text = "exp of values as large as 100 overflows float32"},
      {.op = "nll_loss_forward",
       .made = nan,
       .ranges = {{-3, -1}},
       .fault = kNoTargets,
       .text = "the loss is a mean over no targets, since every label is ignored"},
      {.op = "sqrt",
       .made = inf,
       .ranges = {{1, 1}, {0, 0}},
       .fault = kInfiniteSlope,
       .text = "the slope of sqrt is infinite or undefined at 1 place",
       .backward = true},
      {.op = "_softmax",
       .made = nan,
       .ranges = {{-1, 1}},
       .fault = kMaskedRow,
       .text = "_softmax of a row in which every entry is masked",
       .took_mask = true},
      {.op = "div",
       .made = {.nan = 1, .size = 1},
       .ranges = {{0, 0}, {0, 0}},
       .fault = kNoTargets,
       .text = "0 divided by a count of 0, as in a mean over no targets",
       .ends_in_count = true},
      {.op = "lgamma",
       .made = nan,
       .ranges = {{1, 2}},
       .fault = kUnknown,
       .text = "lgamma made NaN from finite values as large as 2"},
  };
  for (const FactsCase& test : cases) {
    FailedOp op = {.name = test.op,
                   .backward = test.backward,
                   .dtype = "float32",
                   .made = test.made,
                   .operands = {},
                   .took_mask = test.took_mask,
                   .ends_in_count = test.ends_in_count};
    for (const auto& [min, max] : test.ranges)
      op.operands.push_back({.counts = {.size = 8}, .min = min, .max = max});
    EXPECT_EQ(FactsOf(op).text, test.text);
    EXPECT_EQ(FactsOf(op).fault, test.fault) << test.text;
  }
}

}  // namespace
}  // namespace summaryd
