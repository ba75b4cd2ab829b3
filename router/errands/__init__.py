"""Service jobs: jobs that a router runs for a session, because they need credentials that no machine gets."""
