#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "summaryd/alerts/last_scalars.h"
#include "summaryd/daemon/run_alerts.h"

namespace summaryd {

// Applies the rules that need a stream's values, of each config that the stream's job is judged by:
// `bound`, `spike`, `quiet` with `tensors`, and `finished`. Use only on the run's strand.
class StreamRules {
 public:
  using OnNews = absl::FunctionRef<void(const v1::Incident& news)>;

  // Both outlive this object.
  StreamRules(RunAlerts& alerts, const v1::StreamHeader& stream)
      : alerts_(&alerts), stream_(&stream) {}

  // Takes on the configs that are in force now. Call it before each batch.
  void Refresh();
  // Whether any rule looks at values.
  bool is_needed() const { return is_needed_; }
  // Set once after each change of a config.
  std::optional<v1::RuleHints> TakeHints() { return std::exchange(hints_, std::nullopt); }

  // Takes a new record of the data lane.
  void Observe(const v1::Record& record, OnNews on_news);
  // As ValueMonitor::TryObserve().
  bool TryObserve(const PlainScalar& scalar, absl::FunctionRef<bool()> store);
  // For the end of the stream: resolves the incidents of the tags that have recovered.
  void Settle(OnNews on_news);

  // The tags that were observed since the last call, if a `quiet` rule needs them.
  QuietIncidents::Tags TakeTags() { return std::exchange(tags_, {}); }
  // Null unless a rule tells of the run's finish.
  LastScalars* last_scalars() { return last_scalars_ ? &*last_scalars_ : nullptr; }

 private:
  struct Judge {
    IncidentDesk* desk;
    std::shared_ptr<const Policy> policy;
    std::unique_ptr<ValueMonitor> monitor;  // Borrows the policy's rules. Null if none needs it.
  };

  std::unique_ptr<ValueMonitor> MonitorFor(IncidentDesk& desk, Rules rules) const;
  bool TryObserve(std::span<Judge> judges, const PlainScalar& scalar,
                  absl::FunctionRef<bool()> store);

  RunAlerts* alerts_;
  const v1::StreamHeader* stream_;
  std::vector<Judge> judges_;
  bool is_needed_ = false;
  bool needs_tags_ = false;
  QuietIncidents::Tags tags_;
  std::optional<LastScalars> last_scalars_;
  std::optional<v1::RuleHints> hints_;
};

}  // namespace summaryd
