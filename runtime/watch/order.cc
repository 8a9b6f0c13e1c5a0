#include "runtime/watch/order.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace summaryd {

std::vector<Placed> InExecutionOrder(std::span<const Moment> moments, uint64_t first_order) {
  std::vector<Placed> placed;
  placed.reserve(moments.size());
  for (size_t i = 0; i < moments.size(); ++i)
    placed.push_back({.index = i, .order = moments[i].OrderIn(first_order)});
  std::ranges::sort(placed, {}, [&](const Placed& one) {
    const Moment& moment = moments[one.index];
    return std::tuple(moment.is_last, one.order, !moment.blamed, moment.position, one.index);
  });

  // A loss that was handed over late was computed before the backward pass.
  const auto is_late = [&](const Placed& one) { return moments[one.index].is_late; };
  const auto after_loss = std::ranges::find_if(placed, [&](const Placed& one) {
    const Moment& moment = moments[one.index];
    return !moment.at_start && (moment.phase > Phase::kLoss || moment.is_last);
  });
  const uint64_t latest_loss =
      after_loss == placed.end() ? std::numeric_limits<uint64_t>::max() : after_loss->order;
  for (auto next = after_loss, one = after_loss; one != placed.end(); ++one)
    if (is_late(*one)) std::rotate(next++, one, one + 1);

  uint64_t order = 0;
  for (Placed& one : placed) {
    order = std::max(order, is_late(one) ? std::min(one.order, latest_loss) : one.order);
    one.order = order;
  }
  return placed;
}

size_t MaxBadChecks(Phase phase, bool evaluating) {
  if (evaluating) return 200;
  return phase <= Phase::kForward ? 4'000 : 20'000;
}

}  // namespace summaryd
