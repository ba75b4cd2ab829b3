"""The kinds of scene for each role."""

OF_ROLE = {
    "router": ("ignore", "answer", "dispatch", "steer", "attach", "post", "silent", "confidence", "planted"),
    "watchdog": ("stuck", "slow", "drifting"),
}
