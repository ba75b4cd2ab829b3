"""The floor: an agent loop on bare litellm and a subprocess, which stores nothing. It runs as a process of its own.

It takes the service's flags and settings, and answers at the same webhook, so that one client can measure both.
"""

import argparse
import asyncio
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI

from nightdesk.shared.base.imports import load_litellm

BASH = {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}


async def work(litellm: Any, client: httpx.AsyncClient, thread: str, text: str) -> None:
    messages = [{"role": "user", "content": json.dumps({"kind": "brief", "text": text})}]
    while True:
        response = await litellm.acompletion(
            model="openai/strong",
            api_base=os.environ["NIGHTDESK_MODELS__API_BASE"],
            api_key="scripted",
            messages=messages,
            tools=[{"type": "function", "function": BASH}],
        )
        message = response.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            command = json.loads(call.function.arguments)["command"]
            process = await asyncio.create_subprocess_exec("bash", "-c", command, stdout=asyncio.subprocess.PIPE)
            output, _ = await process.communicate()
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output.decode()})
    await client.post(os.environ["NIGHTDESK_OUTBOX__WEBHOOK_URL"], json={"thread": thread, "text": message.content})


def add_route(app: FastAPI, data: Path) -> None:
    litellm, client, tasks = load_litellm(), httpx.AsyncClient(), set()

    @app.post("/v1/triggers", status_code=202)
    async def task(body: dict[str, Any]) -> None:
        tasks.add(running := asyncio.create_task(work(litellm, client, body["thread"], body["text"])))
        running.add_done_callback(tasks.discard)


def serve(complete: Callable[[FastAPI, Path], None]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--data", type=Path)
    flags, app = parser.parse_args(), FastAPI()
    app.get("/readyz")(lambda: None)
    complete(app, flags.data)
    listener = socket.create_server(("127.0.0.1", flags.port), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (flags.data / "api_token").write_text("unused")
    (flags.data / "address").write_text(f"http://127.0.0.1:{listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=3600)).run([listener])


if __name__ == "__main__":
    serve(add_route)
