# Scrapes lorad daemons as the job that alerts.yml and the dashboard expect. Change the addresses.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: lorad
    # The file holds the daemons' --metrics-key. Without it, every adapter counts as "@other".
    authorization:
      credentials_file: /etc/prometheus/lorad-metrics-key
    static_configs:
      - targets: ["gpu1.internal:8000", "gpu2.internal:8000", "gpu3.internal:8000"]
