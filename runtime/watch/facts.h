// Says what an op's operands were when it made a non-finite value, and what that shows.
#pragma once

#include <string>
#include <vector>

#include "runtime/findings/finding.h"

namespace summaryd {

struct FailedOp {
  std::string name;  // As ATen spells it. In the backward pass, the op that is differentiated.
  bool backward = false;
  std::string dtype;
  Counts made;  // The non-finite values that its operands do not explain.
  // In the op's order. For an elementwise op, each covers only the places of those values.
  std::vector<Stats> operands;
  bool took_mask = false;      // An operand held the infinities of a mask.
  bool ends_in_count = false;  // The last operand is an integer.
};

struct Facts {
  Fault fault = Fault::kUnknown;
  std::string text;  // Such as "log of 3 values below 0, the least -0.002".
};

Facts FactsOf(const FailedOp& op);

}  // namespace summaryd
