"""What this process has done, for Prometheus. No label holds an id, a name or a space."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 4 * 3600)

BATCH_SIZE = Histogram("nightdesk_router_batch_size", "Triggers in a decision", buckets=(1, 2, 3, 5, 10, 20, 50))
DECISION = Histogram("nightdesk_decision_seconds", "From an addressed trigger to its decision", buckets=_SECONDS)
TASK = Histogram("nightdesk_task_seconds", "From a session's start to its end", ["outcome"], buckets=_SECONDS)
ENTERED = Counter("nightdesk_entered_state", "Triggers, sessions and messages entering a state", ["kind", "state"])
CALLS = Counter("nightdesk_model_calls", "Model calls, by how they ended", ["role", "result"])
CALL_SECONDS = Histogram("nightdesk_model_call_seconds", "Model calls that succeeded", ["role"], buckets=_SECONDS)
TOKENS = Counter("nightdesk_tokens", "Tokens; cached ones are also counted as input", ["role", "kind"])
COST = Counter("nightdesk_cost_usd", "Cost at litellm's prices; 0 for a model that it has no price for", ["role"])
VERDICTS = Counter("nightdesk_verdicts", "The judge's verdicts", ["state"])
ACTIONS = Counter("nightdesk_watchdog_actions", "What the Watchdog did about them", ["action"])
RECOVERIES = Counter("nightdesk_recoveries", "Turns taken over after their lease ran out", ["queue"])
FAMILY_WRITES = Counter("nightdesk_step_writes", "Writes of steps on PostgreSQL, by how they ran", ["how"])
TURNS = Gauge("nightdesk_turns_running", "Turns in this process", ["queue"])
