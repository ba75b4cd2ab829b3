global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Compose's DNS gives one address for each running container of a service, so scaling needs no change here.
scrape_configs:
  - job_name: router
    authorization: {credentials_file: /run/nightdesk/metrics_token}
    dns_sd_configs: [{names: [router], type: A, port: 7420, refresh_interval: 15s}]
  - job_name: worker
    authorization: {credentials_file: /run/nightdesk/metrics_token}
    dns_sd_configs: [{names: [worker], type: A, port: 7420, refresh_interval: 15s}]
  - job_name: watchdog
    authorization: {credentials_file: /run/nightdesk/metrics_token}
    dns_sd_configs: [{names: [watchdog], type: A, port: 7420, refresh_interval: 15s}]
