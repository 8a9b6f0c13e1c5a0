#include "runtime/watch/facts.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

using enum Fault;

// `names` has a space on both sides of each name.
bool IsOneOf(const FailedOp& op, std::string_view names) {
  return names.find(" " + op.name + " ") != std::string_view::npos;
}

bool HoldsZero(const Stats& operand) { return operand.min == 0 || operand.max == 0; }

double LargestOperand(const FailedOp& op) {
  double largest = 0;
  for (const Stats& operand : op.operands) largest = std::max(largest, operand.magnitude());
  return largest;
}

Facts Overflow(const FailedOp& op, Fault fault) {
  return {.fault = fault,
          .text = absl::StrFormat("%s%s of values as large as %.3g overflows %s",
                                  op.backward ? "the gradient of " : "", op.name,
                                  LargestOperand(op), op.dtype)};
}

// Whether the operands are so large that a square or a sum inside the op may overflow.
bool HasHugeOperand(const FailedOp& op) {
  if (op.dtype == "float16") return LargestOperand(op) >= 1e4;
  return LargestOperand(op) >= (op.dtype == "float64" ? 1e150 : 1e17);
}

Facts OfMask(const FailedOp& op) {
  if (op.made.nan > 0 &&
      (absl::StrContains(op.name, "softmax") || absl::StrContains(op.name, "attention")))
    return {.fault = kMaskedRow, .text = op.name + " of a row in which every entry is masked"};
  if (op.made.nan > 0 && op.name == "sub")
    return {.fault = kMaskedRow,
            .text = "-Inf minus -Inf, as in a row in which every entry is masked"};
  return {.fault = kMaskMisused, .text = op.name + " of the infinity that a mask holds"};
}

// For an op that has a limited domain. Unset if the operands were within it.
std::optional<Facts> OfDomain(const FailedOp& op) {
  const Stats& first = op.operands.front();
  const std::string nans = Plural(op.made.nan, "value");
  const int edge = op.name == "log1p" ? -1 : 0;
  if (IsOneOf(op, " log log2 log10 log1p sqrt rsqrt pow ") && op.made.nan > 0 && first.min < edge) {
    return Facts{.fault = edge == 0 ? kNegativeArgument : kOutsideUnitRange,
                 .text = absl::StrFormat("%s of %s below %d, the least %.3g", op.name, nans, edge,
                                         first.min)};
  }
  if (IsOneOf(op, " log log2 log10 log1p ") && op.made.neg_inf > 0) {
    return Facts{.fault = edge == 0 ? kLogOfZero : kOutsideUnitRange,
                 .text = absl::StrFormat("%s of %s equal to %d", op.name,
                                         Plural(op.made.neg_inf, "value"), edge)};
  }
  if (IsOneOf(op, " acos asin atanh erfinv ") && first.magnitude() >= 1) {
    return Facts{.fault = kOutsideUnitRange,
                 .text = absl::StrFormat("%s of %s not inside -1 to 1, the farthest %.9g", op.name,
                                         Plural(op.made.nonfinite(), "value"),
                                         first.max >= -first.min ? first.max : first.min)};
  }
  const Stats& divisor = IsOneOf(op, " rsqrt pow ") ? first : op.operands.back();
  if (IsOneOf(op, " div reciprocal addcdiv remainder fmod floor_divide rsqrt pow ") &&
      HoldsZero(divisor)) {
    return Facts{
        .fault = op.name == "addcdiv" && op.dtype == "float16" ? kEpsIsZero : kDivisionByZero,
        .text =
            absl::StrCat(op.made.nan == op.made.nonfinite() ? "0 divided by 0" : "division by 0",
                         " at ", Plural(op.made.nonfinite(), "place"))};
  }
  return std::nullopt;
}

}  // namespace

Facts FactsOf(const FailedOp& op) {
  if (op.operands.empty()) return {};
  if (op.took_mask) return OfMask(op);
  const bool only_nan = op.made.nan == op.made.nonfinite();
  if (op.backward) {
    if (IsOneOf(op,
                " sqrt rsqrt pow norm linalg_vector_norm std cdist _cdist_forward atan2 acos asin "
                "hypot ") &&
        std::ranges::any_of(op.operands, HoldsZero)) {
      return {.fault = kInfiniteSlope,
              .text = absl::StrFormat("the slope of %s is infinite or undefined at %s", op.name,
                                      Plural(op.made.nonfinite(), "place"))};
    }
  } else if (op.name == "div" && op.ends_in_count && only_nan && op.made.size == 1) {
    return {.fault = kNoTargets, .text = "0 divided by a count of 0, as in a mean over no targets"};
  } else if (const std::optional<Facts> facts = OfDomain(op)) {
    return *facts;
  } else if (only_nan && op.name == "gather") {
    return {.fault = kUnknown, .text = "an index is out of range, so gather filled in NaN"};
  } else if (only_nan && op.name.starts_with("nll_loss")) {
    return {.fault = kNoTargets,
            .text = "the loss is a mean over no targets, since every label is ignored"};
  } else if (const uint64_t size = op.operands.front().counts.size;
             only_nan && size <= 1 && IsOneOf(op, " mean std var mse_loss l1_loss ")) {
    return {.fault = kTooFewValues, .text = absl::StrCat(op.name, " of ", Plural(size, "value"))};
  }
  if (!only_nan)
    return Overflow(
        op, !op.backward && IsOneOf(op, " exp exp2 expm1 cosh sinh ") ? kExpOverflow : kOverflow);
  return {.fault = HasHugeOperand(op) ? kOverflow : kUnknown,
          .text = absl::StrFormat("%s made NaN from finite values as large as %.3g", op.name,
                                  LargestOperand(op))};
}

}  // namespace summaryd
