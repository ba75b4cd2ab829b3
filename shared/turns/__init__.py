"""Who runs when: leases, queues and background tasks."""
