#include "summaryd/alerts/remedies.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

// The code that a remedy shows, as a framework spells it.
struct Spelling {
  const char* above_zero;
  const char* log;
  const char* unit_range;
  const char* root;
  const char* lowest;
};

Spelling SpellingOf(const v1::Watched& watched) {
  if (watched.framework() == "torch") {
    return {.above_zero = "x.clamp_min(eps)",
            .log = "x.clamp_min(eps).log()",
            .unit_range = "x.clamp(-1 + 1e-6, 1 - 1e-6)",
            .root = "(x + 1e-12).sqrt()",
            .lowest = "torch.finfo(x.dtype).min"};
  }
  if (watched.framework() == "jax") {
    return {.above_zero = "jnp.maximum(x, eps)",
            .log = "jnp.log(jnp.maximum(x, eps))",
            .unit_range = "jnp.clip(x, -1 + 1e-6, 1 - 1e-6)",
            .root = "jnp.sqrt(x + 1e-12)",
            .lowest = "jnp.finfo(x.dtype).min"};
  }
  if (watched.framework() == "tensorflow") {
    return {.above_zero = "tf.maximum(x, eps)",
            .log = "tf.math.log(tf.maximum(x, eps))",
            .unit_range = "tf.clip_by_value(x, -1 + 1e-6, 1 - 1e-6)",
            .root = "tf.sqrt(x + 1e-12)",
            .lowest = "x.dtype.min"};
  }
  if (watched.framework() == "keras") {
    return {.above_zero = "keras.ops.maximum(x, eps)",
            .log = "keras.ops.log(keras.ops.maximum(x, eps))",
            .unit_range = "keras.ops.clip(x, -1 + 1e-6, 1 - 1e-6)",
            .root = "keras.ops.sqrt(x + 1e-12)",
            .lowest = "a large negative number"};
  }
  return {.above_zero = "max(x, eps)",
          .log = "log(max(x, eps))",
          .unit_range = "clip(x, -1 + 1e-6, 1 - 1e-6)",
          .root = "sqrt(x + 1e-12)",
          .lowest = "the type's lowest number"};
}

std::string LowerTheRate(const v1::Watched& watched) {
  return watched.learning_rate() > 0
             ? absl::StrFormat("lower the learning rate from %.3g", watched.learning_rate())
             : "lower the learning rate";
}

// Empty unless the steps before show a divergence, and it can have led to this value.
std::string RemedyForDivergence(const v1::Watched& watched) {
  const v1::Watched::Growth& growth = watched.divergence();
  if (growth.recent_size() != 2 || AnswerOf(watched) == Answer::kCameIn ||
      watched.fault() == v1::Watched::FAULT_MASKED_ROW ||
      watched.fault() == v1::Watched::FAULT_MASK_MISUSED ||
      watched.fault() == v1::Watched::FAULT_NO_TARGETS) {
    return "";
  }
  return absl::StrFormat(
      "Training diverged: %s grew from %.3g at step %d to %.3g at step %d. So %s, warm it up, or "
      "clip the gradients.",
      DescribeSubject(growth.name(), growth.subject()), growth.recent(0).value(),
      growth.recent(0).step(), growth.recent(1).value(), growth.recent(1).step(),
      LowerTheRate(watched));
}

std::string RemedyForOverflow(const v1::Watched& watched) {
  if (watched.has_divergence()) return "";
  if (watched.phase() == v1::Watched::PHASE_UPDATE)
    return "The update itself overflowed. So " + LowerTheRate(watched) + ", or clip the gradients.";
  if (watched.was_steady()) {
    return "Nothing grew in the steps before, so look in this batch for a huge or unscaled value.";
  }
  return "Find where the op's operands became so large. If they rose from step to step, " +
         LowerTheRate(watched) + ".";
}

// Empty if the facts support no remedy.
std::string RemedyForFault(const v1::Watched& watched) {
  const Spelling code = SpellingOf(watched);
  switch (watched.fault()) {
    case v1::Watched::FAULT_BAD_FROM_START:
      return "Look at how it was initialized, or at the checkpoint that it was loaded from.";
    case v1::Watched::FAULT_NEGATIVE_ARGUMENT:
      return absl::StrCat("Keep the argument above 0 before the op, as in ", code.above_zero,
                          ". A where() around the result does not protect the gradient.");
    case v1::Watched::FAULT_LOG_OF_ZERO:
      return absl::StrCat("Keep the argument above 0: ", code.log,
                          ". For probabilities, use log_softmax or a loss that takes logits.");
    case v1::Watched::FAULT_OUTSIDE_UNIT_RANGE:
      return absl::StrCat("Clamp the argument to just inside the domain: ", code.unit_range, ".");
    case v1::Watched::FAULT_DIVISION_BY_ZERO:
      return watched.dtype() == "float16"
                 ? "Add eps to the divisor. In float16 it must be 1e-7 or more."
                 : "Add eps to the divisor, or clamp it away from 0.";
    case v1::Watched::FAULT_EPS_IS_ZERO:
      return "The optimizer's eps is too small for float16. Keep the weights in float32, or raise "
             "eps to 1e-4.";
    case v1::Watched::FAULT_OVERFLOW: return RemedyForOverflow(watched);
    case v1::Watched::FAULT_EXP_OVERFLOW:
      return "Clamp the exponent, subtract its maximum, or use softplus, softmax or logsumexp.";
    case v1::Watched::FAULT_MASKED_ROW:
      return absl::StrCat("Leave one entry of each row unmasked, or mask with ", code.lowest,
                          " in place of -Inf.");
    case v1::Watched::FAULT_MASK_MISUSED:
      return absl::StrCat("Leave the masked entries out of this op, or mask with ", code.lowest,
                          " in place of -Inf.");
    case v1::Watched::FAULT_NO_TARGETS:
      return "Drop batches that have no labels, or sum the loss and divide by the number of "
             "targets clamped to 1.";
    case v1::Watched::FAULT_TOO_FEW_VALUES:
      return "Handle a selection that is empty or has one value before this op.";
    case v1::Watched::FAULT_INFINITE_SLOPE:
      return absl::StrCat("Add eps to keep the argument away from that point, as in ", code.root,
                          ".");
    default: return "";
  }
}

std::string RemedyForInput(const v1::Watched& watched) {
  if (!watched.is_data())
    return "The step did not make this value. Look at the code that made or loaded the tensor.";
  return absl::StrCat("The data is bad: find ",
                      watched.has_sample()
                          ? absl::StrCat("sample ", watched.sample(), " of the batch")
                          : "the sample",
                      ", and clean it or drop it in the loader.");
}

// Only PyTorch's watch can drop the update of a spike.
std::string RemedyForSpike(const v1::Watched& watched) {
  if (!watched.framework().empty() && watched.framework() != "torch") return "Look at the batch.";
  return absl::StrCat("Look at the batch. With ",
                      watched.by_flags() ? "--skip-spikes" : "skip_spikes=True",
                      ", the watch drops such an update.");
}

}  // namespace

std::vector<std::string> Remedies(const v1::Incident& incident) {
  if (incident.exit().out_of_memory() && !incident.has_first()) {
    return {
        "The kernel killed a process because the job ran out of the host's memory, not a GPU's. "
        "Ask "
        "the scheduler for more, or use fewer loader workers. If it grew with each step, look for "
        "tensors that are kept."};
  }
  if (incident.reason() == v1::Incident::REASON_FAILED &&
      absl::StrContains(incident.exit().message(), "device-side assert")) {
    return {
        "A GPU reports an assert some calls late, so that line may be innocent. Run again with "
        "CUDA_LAUNCH_BLOCKING=1, or on the CPU, to get the right one. If a NaN set it off, "
        "summaryd run --ops names the op that made the NaN."};
  }
  if (incident.reason() == v1::Incident::REASON_UNCHECKED) {
    return {
        "The error is summaryd's, and the job goes on without that check. Logged values are still "
        "checked. Try the latest summaryd, and report the error with your framework's version."};
  }
  if (const v1::Finding::Skips& share = incident.skip_share(); incident.has_skip_share()) {
    return {share.for_spikes() > share.for_damage()
                ? "The model does not learn from those batches. Look at those that the spike "
                  "incidents saved. If they are sound, stop skipping spikes."
                : "The model does not learn from those batches. Fix the cause that this job's "
                  "nonfinite incident names."};
  }
  if (incident.has_watched_spike() && incident.skipped() == 0)
    return {RemedyForSpike(incident.watched_spike())};
  if (incident.reason() != v1::Incident::REASON_NONFINITE &&
      incident.reason() != v1::Incident::REASON_SCALER &&
      incident.reason() != v1::Incident::REASON_STALLED)
    return {};
  if (!incident.first().has_watched()) {
    if (incident.first().under_watch()) return {};
    return {"A watch finds where it began: summaryd run --watch, for PyTorch, JAX and Keras."};
  }
  const v1::Watched& watched = incident.first().watched();
  std::vector<std::string> lines;
  std::string remedy = RemedyForFault(watched);
  if (remedy.empty() && AnswerOf(watched) == Answer::kCameIn) remedy = RemedyForInput(watched);
  for (const std::string& line : {RemedyForDivergence(watched), remedy}) {
    if (!line.empty()) lines.push_back(line);
  }
  const bool may_be_overflow = watched.fault() == v1::Watched::FAULT_OVERFLOW ||
                               watched.fault() == v1::Watched::FAULT_EXP_OVERFLOW ||
                               (watched.facts().empty() && incident.first().counts().nan() == 0);
  if (watched.dtype() == "float16" && may_be_overflow)
    lines.emplace_back("float16 ends at 65504. bfloat16 has the range of float32.");
  if (!watched.note().empty()) lines.push_back("No op is named: " + Printable(watched.note(), 600));
  return lines;
}

}  // namespace summaryd
