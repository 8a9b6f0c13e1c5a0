# Prometheus alert rules for the daemon itself. Scrape it as the job "summaryd".
groups:
  - name: summaryd
    rules:
      - alert: SummarydDown
        expr: up{job="summaryd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "summaryd at {{ $labels.instance }} is down, so no job can raise an alert"
      - alert: SummarydDiskErrors
        expr: increase(summaryd_disk_errors_total[5m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "summaryd at {{ $labels.instance }} cannot write to its logdir"
      - alert: SummarydRecordsLost
        expr: increase(summaryd_records_dropped_total[10m]) + increase(summaryd_records_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs of {{ $labels.instance }} are losing records; summaryd status names the runs"
      - alert: SummarydBacklogGrowing
        expr: summaryd_backlog_records > 1e6 and deriv(summaryd_backlog_records[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "summaryd at {{ $labels.instance }} is falling behind its jobs"
      - alert: SummarydCallsRefused
        expr: increase(summaryd_calls_refused_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "summaryd at {{ $labels.instance }} keeps refusing a job; its log says why"
      - alert: SummarydReceiverDown
        expr: summaryd_receiver_up == 0 and summaryd_notifications_pending > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Alerts are not reaching {{ $labels.receiver }}"
      - alert: SummarydNotificationsLost
        expr: increase(summaryd_notifications_failed_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An alert for {{ $labels.receiver }} was given up on"
