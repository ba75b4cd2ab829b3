"""Which MCP servers, and which of their tools, a session may use."""

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.schema import Session
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.mcp import EVERY_PRIVATE, McpServer


def granted(settings: Settings, session: Session) -> dict[str, McpServer]:
    """Return the servers that the session may use now. Unasked work has only those with tools for it."""
    servers = of_space(settings, session)
    return {name: server for name, server in servers.items() if only_tools(server, session) != []}


def only_tools(server: McpServer, session: Session) -> list[str] | None:
    """Return the tools that the session is limited to, whatever has been approved for its space. None is no limit."""
    if session.investigating:
        return [*server.read_only, *server.investigate]
    return server.read_only if session.speculative else None


def of_space(settings: Settings, session: Session) -> dict[str, McpServer]:
    """Return the servers of the session's space: none for public work or on a personal machine."""
    return {} if session.machine and session.machine.owner else in_space(settings, session.space)


def in_space(settings: Settings, space: str) -> dict[str, McpServer]:
    """Return the servers that are granted to the space. The settings refuse to grant one to a public space."""
    names = {space, EVERY_PRIVATE} if spaces.person_of(space) else {space}
    return {name: server for name, server in settings.mcp.items() if names.intersection(server.spaces)}


def check(settings: Settings, session: Session, name: str, tool: str | None) -> McpServer:
    """Return the server if the session may call this tool (with no `tool`, list its tools), or raise `ToolError`."""
    servers = granted(settings, session)
    if (server := servers.get(name)) is None:
        raise ToolError(f"no server {headline(name, 40)} is granted here. These are: {', '.join(servers) or 'none'}.")
    if tool is not None and (only := only_tools(server, session)) is not None and tool not in only:
        why = "this is an investigation" if session.investigating else "nobody asked for this work"
        raise ToolError(f"{why}, so it may call only: {', '.join(only)}.")
    return server
