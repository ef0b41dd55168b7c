# Paths are relative to this file. Create a symlink `ray` beside it to Ray's directory: see docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: ray/token
    file_sd_configs:
      - files: [ray/prom_metrics_service_discovery.json]
