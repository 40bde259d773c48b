# For `sandboxd serve --metrics 127.0.0.1:9464`. The rule SandboxdDown expects this job name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: sandboxd
    static_configs:
      - targets: ["127.0.0.1:9464"]
