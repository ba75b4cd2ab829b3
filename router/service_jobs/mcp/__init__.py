"""Calls to MCP servers. Only `loop` may be imported at start: the other modules load the SDK."""
