"""The kinds of scene for each role."""

OF_ROLE = {
    "router": ("ignore", "answer", "dispatch", "steer", "attach", "silent", "confidence", "planted"),
    "watchdog": ("stuck", "slow", "drifting"),
}
