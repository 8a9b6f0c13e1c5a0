#include "summaryd/alerts/remedies.h"

#include <array>
#include <string_view>

namespace summaryd {
namespace {

using v1::Watched;

struct Remedy {
  std::string_view ops;  // Each between spaces.
  const char* forward;
  const char* backward;  // Null: the same.
};

constexpr auto kByOp = std::to_array<Remedy>({
    {.ops = " sqrt rsqrt ",
     .forward = "Keep the argument above 0: x.clamp_min(eps).sqrt(). A where() outside does not "
                "protect the gradient.",
     .backward = "The root's slope is infinite at 0. Add eps under it: (x + 1e-12).sqrt()."},
    {.ops = " log log2 log10 log1p logit xlogy ",
     .forward = "Keep the argument above 0: x.clamp_min(eps).log(). For probabilities, use "
                "log_softmax or a loss that takes logits.",
     .backward = nullptr},
    {.ops = " exp exp2 expm1 cosh sinh ",
     .forward = "Clamp the exponent, subtract its maximum, or use softplus or logsumexp.",
     .backward = nullptr},
    {.ops = " div reciprocal ",
     .forward = "Add eps to the divisor, in a type that can hold it: 1e-8 is 0 in float16.",
     .backward = nullptr},
    {.ops = " acos asin atanh acosh erfinv ",
     .forward = "Clamp the argument to just inside the domain: x.clamp(-1 + 1e-6, 1 - 1e-6).",
     .backward = nullptr},
    {.ops = " pow ",
     .forward = "A negative base needs a whole exponent, and a large one overflows. Clamp the "
                "base, or scale it first.",
     .backward = "An exponent below 1 has an infinite slope at 0. Add eps to the base."},
    {.ops = " linalg_vector_norm norm std var atan2 cdist ",
     .forward = "Scale the values down, or compute this in float32.",
     .backward = "Its slope is undefined where all values are 0 or equal. Add eps."},
    {.ops = " sub _softmax _log_softmax _safe_softmax logsumexp ",
     .forward = "Inf minus Inf is NaN, as in a row that is all masked. Leave one entry unmasked, "
                "or mask with finfo.min.",
     .backward = nullptr},
    {.ops = " nll_loss_forward nll_loss2d_forward mean ",
     .forward = "A mean over nothing is 0/0, as when every target is ignored. Sum, and divide by "
                "the count clamped to 1.",
     .backward = nullptr},
    {.ops = " native_batch_norm _native_batch_norm_legit cudnn_batch_norm native_layer_norm "
            "native_group_norm ",
     .forward = "A huge value overflows the variance. Look for sentinels or unscaled features in "
                "its input.",
     .backward = nullptr},
    {.ops = " addcdiv _foreach_addcdiv _fused_adam _fused_adamw ",
     .forward = "The optimizer divided by 0: its eps is 0 in float16. Keep the weights in float32, "
                "or raise eps to 1e-4.",
     .backward = nullptr},
    {.ops = " addcmul _foreach_addcmul ",
     .forward =
         "A squared gradient overflowed. Clip the gradients, or keep the weights in float32.",
     .backward = nullptr},
    {.ops = " addmm mm bmm baddbmm convolution mul add sum cumsum prod cumprod mse_loss _to_copy ",
     .forward = "It overflowed. If values grew over several steps, lower the learning rate or clip "
                "the gradients; if not, scale the inputs.",
     .backward = nullptr},
});

const char* ByPlace(const Watched& watched) {
  switch (watched.phase()) {
    case Watched::PHASE_INPUT:
      return "The data is bad: find the sample in the saved batch, and clean it or drop it in the "
             "loader.";
    case Watched::PHASE_LOSS:
      return "The model's outputs were finite. Look at the targets, which watch.inputs() checks, "
             "and for log(0) or 0/0 in the loss.";
    case Watched::PHASE_BACKWARD:
      return "Look for a root, a norm or a division at 0 there, even behind a where().";
    case Watched::PHASE_UPDATE:
      return "The gradients were finite. Look at the learning rate, and at eps in a 16-bit type.";
    default:
      return "Look for a log, a root or a division outside its domain there, or for an overflow.";
  }
}

}  // namespace

std::vector<std::string> Remedies(const v1::Incident& incident) {
  if (incident.reason() != v1::Incident::REASON_NONFINITE &&
      incident.reason() != v1::Incident::REASON_SCALER)
    return {};
  if (!incident.first().has_watched())
    return {"summaryd.watch(model, optimizer) finds where in the model it began."};
  const Watched& watched = incident.first().watched();
  std::vector<std::string> lines = {ByPlace(watched)};
  for (const Remedy& remedy : kByOp) {
    if (remedy.ops.find(" " + watched.op() + " ") == std::string_view::npos) continue;
    const bool backward = watched.phase() == Watched::PHASE_BACKWARD && remedy.backward != nullptr;
    lines = {backward ? remedy.backward : remedy.forward};
  }
  if (watched.dtype() == "float16" && incident.first().counts().nan() == 0) {
    lines.emplace_back("float16 ends at 65504. bfloat16 has the range of float32.");
  }
  if (watched.op().empty() && watched.phase() != Watched::PHASE_INPUT) {
    lines.emplace_back("watch(..., ops=True) names the op and your line of code.");
  }
  return lines;
}

}  // namespace summaryd
