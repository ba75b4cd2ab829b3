"""What the daemon and the service must agree on. The service imports nothing else of the daemon."""
