#include "summaryd/server/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include "absl/strings/str_cat.h"
#include "runtime/base/status.h"
#include "summaryd/base/sockets.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using prometheus::MetricFamily;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// A name that ends in _total is a counter's.
MetricFamily Family(const std::string& name, const std::string& help) {
  using enum prometheus::MetricType;
  return {.name = "summaryd_" + name,
          .help = help,
          .type = name.ends_with("_total") ? Counter : Gauge,
          .metric = {}};
}

template <typename Number>
MetricFamily With(MetricFamily family, Number value, Labels labels = {}) {
  prometheus::ClientMetric& metric = family.metric.emplace_back();
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = static_cast<double>(value);
  return family;
}

// Every pair is there from the start, or a rate would miss its first incident.
MetricFamily Incidents(StatusBoard::Totals& totals) {
  using v1::Incident;
  MetricFamily family =
      Family("incidents_total", "Incidents that opened with, or rose to, a severity.");
  for (int reason = Incident::Reason_MIN; reason <= Incident::Reason_MAX; ++reason) {
    for (const Severity severity :
         {Incident::SEVERITY_INFO, Incident::SEVERITY_WARNING, Incident::SEVERITY_CRITICAL}) {
      family = With(std::move(family), totals.incidents[{static_cast<Reason>(reason), severity}],
                    {{.name = "reason", .value = WordOf(static_cast<Reason>(reason))},
                     {.name = "severity", .value = WordOf(severity)}});
    }
  }
  return family;
}

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(const DaemonContext& daemon) : daemon_(&daemon) {}

  std::vector<MetricFamily> Collect() const override {
    StatusBoard::Totals totals = daemon_->board.totals();
    const StatusBoard::Change& records = totals.records;
    const auto by_receiver = [receivers = daemon_->policies.Status()](MetricFamily family,
                                                                      const auto& value_of) {
      for (const v1::ReceiverStatus& receiver : receivers) {
        family = With(std::move(family), std::invoke(value_of, receiver),
                      {{.name = "receiver", .value = receiver.name()},
                       {.name = "type", .value = receiver.type()}});
      }
      return family;
    };
    return {
        With(Family("build_info", "The daemon's release."), 1,
             {{.name = "version", .value = SUMMARYD_VERSION}}),
        With(Family("start_time_seconds", "When the daemon started, since 1970 UTC."), started_),
        With(Family("open_streams", "Writers that are connected."), records.open_streams),
        With(Family("backlog_records", "Records that wait in the connected writers' spools."),
             records.backlog),
        With(Family("records_written_total", "Records stored in event files."), records.written),
        With(Family("records_dropped_total", "Records lost before they reached the daemon."),
             records.dropped),
        With(Family("records_refused_total", "Records that were invalid, or over a limit."),
             records.refused),
        With(Family("calls_refused_total",
                    "Calls refused for their token, their run's name or a limit."),
             totals.refused_calls),
        With(Family("disk_errors_total", "Failed writes of event files and journals."),
             totals.disk_errors),
        Incidents(totals),
        by_receiver(Family("notifications_delivered_total", "Notifications that a receiver took."),
                    &v1::ReceiverStatus::delivered),
        by_receiver(Family("notifications_failed_total", "Notifications that were given up on."),
                    &v1::ReceiverStatus::failed),
        by_receiver(Family("notifications_pending", "Notifications that wait for a try."),
                    &v1::ReceiverStatus::pending),
        by_receiver(Family("receiver_up", "0 if the latest try at a receiver failed."),
                    [](const v1::ReceiverStatus& receiver) { return receiver.error().empty(); })};
  }

 private:
  const DaemonContext* daemon_;
  double started_ = UnixSeconds();
};

class HttpServer final : public MetricsServer {
 public:
  HttpServer(const std::string& address, const DaemonContext& daemon)
      : host_(address.substr(0, address.rfind(':'))),
        collector_(std::make_shared<Collector>(daemon)),
        exposer_(address) {
    exposer_.RegisterCollectable(collector_);
  }

  std::string url() const override {
    return absl::StrCat("http://", host_, ":", exposer_.GetListeningPorts().at(0), "/metrics");
  }

 private:
  std::string host_;
  std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& address,
                                                                    const DaemonContext& daemon) {
  if (address.starts_with("unix:") || address.starts_with('['))
    return Invalid("the metrics need an IPv4 HOST:PORT, not %s", address);
  SUMMARYD_RETURN_IF_ERROR(CheckCanListen(address));
  try {
    return std::make_unique<HttpServer>(address, daemon);
  } catch (const std::exception& error) {
    return Invalid("cannot offer metrics on %s: %s", address, error.what());
  }
}

}  // namespace summaryd
