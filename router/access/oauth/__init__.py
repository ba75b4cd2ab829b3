"""The OAuth logins with which the service itself reaches a mailbox or an MCP server."""
