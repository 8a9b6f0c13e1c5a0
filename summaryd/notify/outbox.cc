#include "summaryd/notify/outbox.h"

#include <algorithm>

#include "summaryd/alerts/render.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr Duration kMaxRetryDelay = std::chrono::minutes(5);
constexpr int kMaxFailures = 300;  // About a day.

bool IsOwedAPost(const Incident& incident) {
  if (incident.severity() < Incident::SEVERITY_WARNING) return false;
  return incident.notified_severity() < incident.severity() ||
         (incident.state() == Incident::STATE_RESOLVED && !incident.notified_resolved());
}

}  // namespace

void Outbox::Offer(const Incident& incident, const std::string& url, const OnTried& on_tried) {
  if (!IsOwedAPost(incident) || deliveries_.contains(incident.id())) return;
  deliveries_.emplace(incident.id(),
                      Delivery{.incident = &incident, .url = url, .on_tried = on_tried});
  const bool first = incident.notified_severity() == Incident::SEVERITY_UNSPECIFIED;
  Schedule(incident.id(), first ? options_.group_wait : Duration());
}

bool Outbox::AllTried(uint64_t job_id) const {
  return std::ranges::all_of(deliveries_, [&](const auto& entry) {
    return entry.second.incident->job_id() != job_id || entry.second.failures > 0;
  });
}

bool Outbox::Quiet(bool or_retrying) const {
  return std::ranges::all_of(
      deliveries_, [&](const auto& entry) { return or_retrying && entry.second.failures > 0; });
}

void Outbox::Schedule(const std::string& id, Duration delay) {
  strand_->PostAfter(delay, [self = shared_from_this(), id] { self->Post(id); });
}

void Outbox::Post(const std::string& id) {
  const Delivery& delivery = deliveries_.at(id);
  Incident sent = *delivery.incident;
  // A receiver hears that an incident fires before it hears anything else, however brief it was.
  if (sent.notified_severity() < sent.severity()) sent.set_state(Incident::STATE_FIRING);
  posters_->Post([self = shared_from_this(), sent = std::move(sent), url = delivery.url] {
    const absl::Status result = self->options_.post(url, ToJson(sent));
    self->strand_->Post([self, sent, result] { self->OnPosted(sent, result); });
  });
}

void Outbox::OnPosted(const Incident& sent, const absl::Status& result) {
  Delivery& delivery = deliveries_.at(sent.id());
  const OnTried on_tried = delivery.on_tried;
  const bool retry = absl::IsUnavailable(result) && delivery.failures < kMaxFailures;
  if (retry) {
    const Duration delay = options_.first_retry * (int64_t{1} << std::min(delivery.failures++, 20));
    Schedule(sent.id(), std::min(delay, kMaxRetryDelay));
  } else {
    deliveries_.erase(sent.id());
  }
  on_tried(sent, result, !retry);
}

}  // namespace summaryd
