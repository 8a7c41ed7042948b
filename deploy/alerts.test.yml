rule_files: [alerts.yml]
tests:
  - name: the first dead job alerts, and a denied one does not
    interval: 1m
    input_series:
      - series: sotto_jobs_ended_total{outcome="dead",reason="task_lost"}
        values: _x20 1x40
      - series: sotto_jobs_ended_total{outcome="denied",reason="stale"}
        values: 1+1x60
    alert_rule_test:
      - alertname: SottoJobsNeedALook
        eval_time: 25m
        exp_alerts:
          - exp_labels: { outcome: dead, reason: task_lost }
            exp_annotations:
              summary: A job ended as dead (task_lost). Run `sotto jobs`.
      - alertname: SottoJobsNeedALook
        eval_time: 55m
        exp_alerts: []
