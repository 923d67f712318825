# Alert rules for the coordinator's metrics. docs/integrations.md describes them.
groups:
  - name: reticent
    rules:
      - alert: ReticentDown
        expr: up{job="reticent"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The coordinator at {{ $labels.instance }} does not respond.

      - alert: ReticentFleetDown
        expr: reticent_fleet_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The fleet {{ $labels.fleet }} is not served. GET /fleets gives the cause.

      - alert: ReticentAlarm
        expr: reticent_alerts_open{kind="alarm"} > 0 or increase(reticent_alerts_raised_total{kind="alarm"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The fleet {{ $labels.fleet }} has predicted an alarm class. GET /fleets/{{ $labels.fleet }}/alerts gives the reason.

      # The counter catches an alert that opened and cleared between two scrapes.
      - alert: ReticentAlert
        expr: reticent_alerts_open{kind!="alarm"} > 0 or increase(reticent_alerts_raised_total{kind!="alarm"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The fleet {{ $labels.fleet }} has an alert of kind {{ $labels.kind }}. GET /fleets/{{ $labels.fleet }}/alerts gives the reason.

      # Raise the threshold if rounds.period plus rounds.max_delay is over a minute.
      - alert: ReticentPredictionsStale
        expr: reticent_prediction_age_seconds > 120
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The newest prediction of {{ $labels.fleet }} is {{ $value | humanizeDuration }} old.

      - alert: ReticentDataDiscarded
        expr: increase(reticent_dropped_total{reason=~"model update refused|old label|webhook request|InfluxDB write"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The fleet {{ $labels.fleet }} has discarded data: {{ $labels.reason }}."
