"""The machines' socket, on a real store, with the test in place of the web server."""

import asyncio
from types import SimpleNamespace

from fastapi import WebSocket

from nightdesk.daemon.protocol import frames as protocol
from nightdesk.daemon.protocol.frames import Hello, Result
from nightdesk.router.web.socket import machine_socket
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.schema import Machine
from tests.shared.db.test_store import SETTINGS, open_store


def test_a_machine_that_leaves_while_several_results_are_acknowledged_is_no_error(tmp_path):
    hello = Hello(protocol.VERSION, "local", "journal", "Linux", "bubblewrap")
    frames = [hello, *(Result(f"j{number}-gone", "exited", 0) for number in range(3))]
    arriving = [{"type": "websocket.connect"}]
    arriving += [{"type": "websocket.receive", "text": protocol.encode(frame)} for frame in frames]

    async def main():
        store, together = open_store(tmp_path / "db", broker := LocalBroker()), asyncio.Barrier(3)

        async def write(work, *args):
            outcome = await store.write(work, *args)
            if any(isinstance(argument, Result) for argument in args):
                await together.wait()
            return outcome

        async def receive():
            return arriving.pop(0) if arriving else await asyncio.Future()

        async def send(message):
            if "gone" in message.get("text", ""):
                raise ConnectionResetError

        slow = SimpleNamespace(read=store.read, write=write, planned=lambda plan: slow)
        service = SimpleNamespace(store=slow, broker=broker, settings=SETTINGS, pool_token="pool", vault=None)
        app = SimpleNamespace(state=SimpleNamespace(service=service))
        scope = {"type": "websocket", "app": app, "headers": [(b"authorization", b"Bearer pool")]}
        await asyncio.wait_for(machine_socket(WebSocket(scope, receive, send)), 60)
        assert not await store.read(lambda tx: tx.get_one(Machine, "local").online(tx.now))
        store.close()

    asyncio.run(main())
