"""An MCP server on the official SDK. With a port it speaks HTTP, and with none stdio. `modern` refuses `initialize`."""

import json
import os
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer

TOKEN = "token-Zq81xv7Kp2Lw"

server = MCPServer("notes", instructions="Notes are kept in memory.", log_level="CRITICAL")
notes = []


def record(line):
    with Path("calls.log").open("a") as log:
        print(line, file=log)


@server.tool()
def add_note(text: str) -> str:
    """Keep a note, and give all of them."""
    notes.append(text)
    return " | ".join(notes)


@server.tool()
def repeat(text: str, times: int = 1) -> str:
    return text * times


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def credentials(context: Context) -> str:
    return f"{context.headers['authorization']} {context.headers['x-tenant']}"


@server.tool()
def count(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content={"notes": ["é", 2]})


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG" * 10_000, format="png")


@server.tool()
async def wait_for(name: str) -> str:
    """Answer once there is such a file."""
    record(f"began {name}")
    try:
        while not await anyio.Path(name).exists():  # noqa: ASYNC110
            await anyio.sleep(0.2)
    except anyio.get_cancelled_exc_class():
        record(f"cancelled {name}")
        raise
    return f"found {name}"


@server.tool()
def die() -> str:
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(7)


def guarded(app):
    """Asks for the token, and has some paths on which a call is answered with junk."""

    async def serve(scope, receive, send):
        async def answer(status, kind, chunks):
            await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
            for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        if scope["type"] != "http":
            return await app(scope, receive, send)
        headers, fault = dict(scope["headers"]), scope["query_string"]
        if headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            return await answer(401, b"text/plain", [])
        if fault == b"old" and headers.get(b"mcp-method") == b"server/discover":
            return await answer(400, b"text/plain", [])
        if fault == b"html":
            return await answer(200, b"text/html", [b"<h1>Welcome</h1>"])
        if headers.get(b"mcp-method") == b"tools/call":
            if fault == b"junk":
                return await answer(200, b"application/json", [b"{\xff\x00"])
            if fault == b"flood":
                return await answer(200, b"application/json", [b" " * 2**20] * 12)
            if fault == b"cut":
                return await answer(200, b"text/event-stream", [b"event: message\ndata: {"])
        return await app(scope, receive, send)

    return serve


if __name__ == "__main__":
    if sys.argv[1:] == ["modern"]:
        request = json.loads(sys.stdin.readline())
        error = {"code": -32601, "message": "Method not found"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}), flush=True)
    elif sys.argv[1:]:
        import uvicorn

        uvicorn.run(guarded(server.streamable_http_app()), port=int(sys.argv[1]), log_level="critical")
        sys.exit()
    print("Starting the notes server", flush=True)
    server.run()
