"""Routes for what the agent knows, thinks and has planned."""
