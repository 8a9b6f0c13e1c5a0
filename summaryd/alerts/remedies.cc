#include "summaryd/alerts/remedies.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

// Returns null if the facts support no remedy.
const char* RemedyForFault(const v1::Watched& watched) {
  switch (watched.fault()) {
    case v1::Watched::FAULT_BAD_FROM_START:
      return "Look at how it was initialized, or at the checkpoint that it was loaded from.";
    case v1::Watched::FAULT_NEGATIVE_ARGUMENT:
      return "Keep the argument above 0 before the op, as in x.clamp_min(eps). A where() around "
             "the result does not protect the gradient.";
    case v1::Watched::FAULT_LOG_OF_ZERO:
      return "Keep the argument above 0: x.clamp_min(eps).log(). For probabilities, use "
             "log_softmax or a loss that takes logits.";
    case v1::Watched::FAULT_OUTSIDE_UNIT_RANGE:
      return "Clamp the argument to just inside the domain: x.clamp(-1 + 1e-6, 1 - 1e-6).";
    case v1::Watched::FAULT_DIVISION_BY_ZERO:
      return watched.dtype() == "float16"
                 ? "Add eps to the divisor. In float16 it must be 1e-7 or more."
                 : "Add eps to the divisor, or clamp it away from 0.";
    case v1::Watched::FAULT_EPS_IS_ZERO:
      return "The optimizer's eps is too small for float16. Keep the weights in float32, or raise "
             "eps to 1e-4.";
    case v1::Watched::FAULT_OVERFLOW:
      return watched.lead_up().empty()
                 ? "Nothing grew in the steps before, so look in this batch for a huge or unscaled "
                   "value."
                 : "Look at what had grown, below. If it grew over several steps, lower the "
                   "learning "
                   "rate. If it jumped at once, look in this batch for a huge or unscaled value.";
    case v1::Watched::FAULT_EXP_OVERFLOW:
      return "Clamp the exponent, subtract its maximum, or use softplus, softmax or logsumexp.";
    case v1::Watched::FAULT_MASKED_ROW:
      return "Leave one entry of each row unmasked, or mask with finfo.min in place of -Inf.";
    case v1::Watched::FAULT_MASK_MISUSED:
      return "Leave the masked entries out of this op, or mask with finfo.min in place of -Inf.";
    case v1::Watched::FAULT_NO_TARGETS:
      return "Drop batches that have no labels, or sum the loss and divide by the number of "
             "targets clamped to 1.";
    case v1::Watched::FAULT_TOO_FEW_VALUES:
      return "Handle a selection that is empty or has one value before this op.";
    case v1::Watched::FAULT_INFINITE_SLOPE:
      return "Add eps to keep the argument away from that point, as in (x + 1e-12).sqrt().";
    default: return nullptr;
  }
}

// For a cause whose operands are not known, this says only where to look.
const char* WhereToLook(const v1::Watched& watched) {
  switch (watched.phase()) {
    case v1::Watched::PHASE_INPUT:
      return "The data is bad: find the sample, and clean it or drop it in the loader.";
    case v1::Watched::PHASE_LOSS: return "Look at the targets, and for log(0) or 0/0 in the loss.";
    case v1::Watched::PHASE_BACKWARD:
      return "Look for a root, a norm or a division at 0 there, even behind a where().";
    case v1::Watched::PHASE_UPDATE:
      return "Look at the size of the update, and at eps in a 16-bit type.";
    default:
      return "Look for a log, a root or a division outside its domain there, or for an overflow.";
  }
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
                  "incidents saved. If they are sound, turn skip_spikes off."
                : "The model does not learn from those batches. Fix the cause that this job's "
                  "nonfinite incident names."};
  }
  if (incident.has_watched_spike() && incident.skipped() == 0)
    return {"Look at the batch. With skip_spikes=True, the watch drops such an update."};
  if (incident.reason() != v1::Incident::REASON_NONFINITE &&
      incident.reason() != v1::Incident::REASON_SCALER &&
      incident.reason() != v1::Incident::REASON_STALLED)
    return {};
  if (!incident.first().has_watched()) {
    if (incident.first().under_watch()) return {};
    return {
        "A watch finds where it began: summaryd run --watch for PyTorch and Keras, or "
        "summaryd.jax.watch(train_step) for JAX."};
  }
  const v1::Watched& watched = incident.first().watched();
  std::vector<std::string> lines;
  if (const char* remedy = RemedyForFault(watched)) {
    lines.emplace_back(remedy);
  } else if (watched.facts().empty() && watched.replay() != v1::Watched::REPLAY_NOT_REPRODUCED &&
             watched.replay() != v1::Watched::REPLAY_RECEIVED) {
    lines.emplace_back(WhereToLook(watched));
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
