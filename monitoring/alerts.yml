# Prometheus alerting rules. `promtool test rules alerts_test.yml` checks them.
groups:
  - name: sandboxd
    rules:
      - alert: SandboxdDown
        expr: up{job="sandboxd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer. See `journalctl -u sandboxd`.

      - alert: SandboxdNotReady
        expr: sandboxd_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The daemon takes no runs. `sandboxd run -- true` says why.

      - alert: SandboxdRestarting
        expr: changes(sandboxd_process_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The daemon keeps restarting. See `journalctl -u sandboxd`.

      - alert: SandboxdDiskFilling
        expr: sandboxd_state_disk_available_bytes / sandboxd_state_disk_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the state directory's disk is free. Keep fewer records, or add space.

      - alert: SandboxdCanary
        expr: increase(sandboxd_alerts_total{kind="canary"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: An agent sent a placeholder or a decoy where it does not belong. See `sandboxd report RUN`.

      - alert: SandboxdSuspiciousTraffic
        expr: increase(sandboxd_alerts_total{kind!="canary"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A run had a burst of refusals or a large upload. See `sandboxd report RUN`.

      - alert: SandboxdDecoyRead
        expr: increase(sandboxd_audit_file_touches_total{kind="decoy"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: A run read a decoy credential file, as AWS's SDKs also do. See `sandboxd report RUN`.

      - alert: SandboxdRunsFailing
        expr: |
          sum without (result) (increase(sandboxd_runs_total{result="failed"}[15m]))
            / sum without (result) (increase(sandboxd_runs_total[15m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: sandboxd itself fails over 5% of runs. Try `sandboxd doctor`.

      - alert: SandboxdSlowStarts
        expr: histogram_quantile(0.95, rate(sandboxd_run_startup_seconds_bucket[15m])) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One run in twenty takes over 2.5 s to start. Look for load, or a slow mount.

      - alert: SandboxdModelCallsFailing
        expr: |
          sum without (outcome) (increase(sandboxd_llm_calls_total{outcome="failed"}[15m]))
            / sum without (outcome) (increase(sandboxd_llm_calls_total{outcome!="refused"}[15m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the calls to a provider fail. Check its key and its status.

      - alert: SandboxdDailyBudgetSpent
        expr: increase(sandboxd_budget_stops_total{budget="max-daily-ai-credits"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A daily budget is stopping runs. See `sandboxd ps --all`.

      - alert: SandboxdTelemetryFailing
        expr: increase(sandboxd_telemetry_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Metrics or traces are being lost. See `journalctl -u sandboxd`.
