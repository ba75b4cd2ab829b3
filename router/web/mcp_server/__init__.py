"""Nightdesk as an MCP server, through which the agent in an editor hands work over."""
