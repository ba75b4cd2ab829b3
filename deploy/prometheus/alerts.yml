# Every router reports the same gauges, so they are read with max. Counters are each process's own, and are summed.
groups:
  - name: processes
    rules:
      # A stopped container leaves DNS, and its `up` goes with it.
      - alert: NoRouter
        expr: absent(up{job="router"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No router answers, so nothing is heard or said."}
      - alert: NoWorker
        expr: absent(up{job="worker"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker answers, so tasks wait."}
      - alert: WatchdogSilent
        expr: time() - max(nightdesk_watchdog_last_run_timestamp_seconds) > 120
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "The Watchdog is not running, so a looping session is stopped only by its limits."}
      - alert: NoPoolMachine
        expr: max(nightdesk_machines_online{kind="pool"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No pool machine is connected, so commands wait."}
      - alert: DatabaseUnreachable
        expr: nightdesk_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Router {{ $labels.instance }} can't read the database, and refuses triggers."}
      - alert: RedisUnreachable
        expr: nightdesk_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Router {{ $labels.instance }} can't reach Redis, so work waits."}
      - alert: TurnsKeepDying
        expr: sum(rate(nightdesk_recoveries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Turns keep losing their leases. Look for processes that crash or stall."}

  - name: work
    rules:
      - alert: TriggersWaiting
        expr: max(nightdesk_trigger_oldest_seconds) > 300
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A trigger has been undecided for {{ $value | humanizeDuration }}."}
      - alert: QueueBehind
        expr: max by (queue) (nightdesk_queue_oldest_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.queue }} turn has waited {{ $value | humanizeDuration }} for a slot."}
      - alert: ChannelFailing
        expr: max(nightdesk_channels_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A channel can't listen. `nightdesk status` says why."}
      - alert: OutboxBehind
        expr: max(nightdesk_outbox_oldest_seconds) > 300
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A message has been undelivered for {{ $value | humanizeDuration }}."}
      - alert: RequestsFailed
        expr: sum by (kind) (increase(nightdesk_entered_state_total{kind=~"trigger|message", state="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.kind }} was given up on in the last 15 minutes."}

  - name: models
    rules:
      - alert: ModelRefused
        expr: max by (role) (nightdesk_paused) == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.role }} waits for its model provider, which is down or refuses the key, account or model."}
      - alert: ModelCallsFailing
        expr: >-
          sum by (role) (rate(nightdesk_model_calls_total{result!="ok"}[5m]))
          / sum by (role) (rate(nightdesk_model_calls_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the {{ $labels.role }}'s model calls fail."}
