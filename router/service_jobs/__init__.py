"""Jobs that a router runs for a session, because they need its credentials or its store."""
