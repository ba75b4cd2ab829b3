"""Where a sandbox may connect, and the proxy that holds it to that."""
