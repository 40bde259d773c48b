# In each test the alert must fire for the instance `bad`, and not for `fine`, which comes close.
rule_files: [alerts.yml]
tests:
  - interval: 1m  # fine: down for two minutes
    input_series:
      - {series: 'up{job="sandboxd",instance="fine"}', values: 1x27 0 0 0}
      - {series: 'up{job="sandboxd",instance="bad"}', values: 1x19 0x10}
    alert_rule_test:
      - alertname: SandboxdDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, job: sandboxd}
            exp_annotations:
              summary: The daemon does not answer. See `journalctl -u sandboxd`.

  - interval: 1m  # fine: not ready for four minutes
    input_series:
      - {series: 'sandboxd_ready{instance="fine"}', values: 1x25 0x4}
      - {series: 'sandboxd_ready{instance="bad"}', values: 1x15 0x14}
    alert_rule_test:
      - alertname: SandboxdNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The daemon takes no runs. `sandboxd run -- true` says why.

  - interval: 1m  # fine: restarted once
    input_series:
      - {series: 'sandboxd_process_start_time_seconds{instance="fine"}', values: 1x15 2x14}
      - {series: 'sandboxd_process_start_time_seconds{instance="bad"}', values: 1x9 2x4 3x4 4x10}
    alert_rule_test:
      - alertname: SandboxdRestarting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon keeps restarting. See `journalctl -u sandboxd`.

  - interval: 1m  # fine: 11% free
    input_series:
      - {series: 'sandboxd_state_disk_available_bytes{instance="fine"}', values: 11x30}
      - {series: 'sandboxd_state_disk_size_bytes{instance="fine"}', values: 100x30}
      - {series: 'sandboxd_state_disk_available_bytes{instance="bad"}', values: 9x30}
      - {series: 'sandboxd_state_disk_size_bytes{instance="bad"}', values: 100x30}
    alert_rule_test:
      - alertname: SandboxdDiskFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Under a tenth of the state directory's disk is free. Keep fewer records, or add space.

  - interval: 1m  # fine: an old canary, and a new alert of another kind
    input_series:
      - {series: 'sandboxd_alerts_total{kind="canary",instance="fine"}', values: 0x4 1x25}
      - {series: 'sandboxd_alerts_total{kind="upload",instance="fine"}', values: 0x25 1x4}
      - {series: 'sandboxd_alerts_total{kind="canary",instance="bad"}', values: 0x25 1x4}
      - {series: 'sandboxd_alerts_total{kind="upload",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: SandboxdCanary
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, kind: canary}
            exp_annotations:
              summary: An agent sent a placeholder or a decoy where it does not belong. See `sandboxd report RUN`.

  - interval: 1m  # fine: an old upload, and a new canary
    input_series:
      - {series: 'sandboxd_alerts_total{kind="upload",instance="fine"}', values: 1x30}
      - {series: 'sandboxd_alerts_total{kind="canary",instance="fine"}', values: 0x25 1x4}
      - {series: 'sandboxd_alerts_total{kind="upload",instance="bad"}', values: 0x25 1x4}
      - {series: 'sandboxd_alerts_total{kind="canary",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: SandboxdSuspiciousTraffic
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, kind: upload}
            exp_annotations:
              summary: A run had a burst of refusals or a large upload. See `sandboxd report RUN`.

  - interval: 1m  # fine: only ordinary writes
    input_series:
      - {series: 'sandboxd_audit_file_touches_total{kind="decoy",instance="fine"}', values: 0x30}
      - {series: 'sandboxd_audit_file_touches_total{kind="written",instance="fine"}', values: 0+9x30}
      - {series: 'sandboxd_audit_file_touches_total{kind="decoy",instance="bad"}', values: 0x25 1x4}
      - {series: 'sandboxd_audit_file_touches_total{kind="written",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: SandboxdDecoyRead
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: info, kind: decoy}
            exp_annotations:
              summary: A run read a decoy credential file, as AWS's SDKs also do. See `sandboxd report RUN`.

  - interval: 1m  # fine: 3% fail, and the commands' own failures do not count
    input_series:
      - {series: 'sandboxd_runs_total{result="failed",instance="fine"}', values: 0+1x30}
      - {series: 'sandboxd_runs_total{result="nonzero",instance="fine"}', values: 0+30x30}
      - {series: 'sandboxd_runs_total{result="failed",instance="bad"}', values: 0+1x30}
      - {series: 'sandboxd_runs_total{result="nonzero",instance="bad"}', values: 0+10x30}
    alert_rule_test:
      - alertname: SandboxdRunsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: sandboxd itself fails over 5% of runs. Try `sandboxd doctor`.

  - interval: 1m  # fine: 1% are slow
    input_series:
      - {series: 'sandboxd_run_startup_seconds_bucket{le="2.5",instance="fine"}', values: 0+99x30}
      - {series: 'sandboxd_run_startup_seconds_bucket{le="5.0",instance="fine"}', values: 0+100x30}
      - {series: 'sandboxd_run_startup_seconds_bucket{le="+Inf",instance="fine"}', values: 0+100x30}
      - {series: 'sandboxd_run_startup_seconds_bucket{le="2.5",instance="bad"}', values: 0+80x30}
      - {series: 'sandboxd_run_startup_seconds_bucket{le="5.0",instance="bad"}', values: 0+100x30}
      - {series: 'sandboxd_run_startup_seconds_bucket{le="+Inf",instance="bad"}', values: 0+100x30}
    alert_rule_test:
      - alertname: SandboxdSlowStarts
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: One run in twenty takes over 2.5 s to start. Look for load, or a slow mount.

  - interval: 1m  # fine: 10% fail, and refusals do not count
    input_series:
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="failed",instance="fine"}', values: 0+1x30}
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="answered",instance="fine"}', values: 0+9x30}
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="refused",instance="fine"}', values: 0+90x30}
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="failed",instance="bad"}', values: 0+5x30}
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="answered",instance="bad"}', values: 0+5x30}
      - {series: 'sandboxd_llm_calls_total{provider="openai",outcome="refused",instance="bad"}', values: 0+90x30}
    alert_rule_test:
      - alertname: SandboxdModelCallsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, provider: openai}
            exp_annotations:
              summary: Over a quarter of the calls to a provider fail. Check its key and its status.

  - interval: 1m  # fine: only runs' own budgets
    input_series:
      - {series: 'sandboxd_budget_stops_total{budget="max-daily-ai-credits",instance="fine"}', values: 0x30}
      - {series: 'sandboxd_budget_stops_total{budget="max-turns",instance="fine"}', values: 0+1x30}
      - {series: 'sandboxd_budget_stops_total{budget="max-daily-ai-credits",instance="bad"}', values: 0x25 1x4}
      - {series: 'sandboxd_budget_stops_total{budget="max-turns",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: SandboxdDailyBudgetSpent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, budget: max-daily-ai-credits}
            exp_annotations:
              summary: A daily budget is stopping runs. See `sandboxd ps --all`.

  - interval: 1m  # fine: one error
    input_series:
      - {series: 'sandboxd_telemetry_errors_total{part="export",instance="fine"}', values: 0x27 1 1 1}
      - {series: 'sandboxd_telemetry_errors_total{part="export",instance="bad"}', values: 0+1x30}
    alert_rule_test:
      - alertname: SandboxdTelemetryFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, part: export}
            exp_annotations:
              summary: Metrics or traces are being lost. See `journalctl -u sandboxd`.
