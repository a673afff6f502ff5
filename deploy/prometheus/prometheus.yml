# Scrapes the coordinator, which also reports on its workers. Paths are relative to this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard depend on this job name.
  - job_name: lockstep
    scheme: https
    tls_config: {ca_file: ca.crt}
    # Create the token with: lockstep token create prometheus --role viewer >viewer.token
    authorization: {credentials_file: viewer.token}
    static_configs:
      - targets: ["coordinator.example:7412"]
