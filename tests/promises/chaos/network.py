"""Partitions. Each process reaches each of its peers through a relay of its own, which can go silent.

While a link is cut nothing crosses it, not even the end of a connection, and a new connection gets no answer. When it
is mended, either all that was held arrives late, as TCP would send it again, or the link has forgotten its connections,
as a restarted gateway has: an end that sends is then reset, and one that only listens is never told.
"""

import asyncio
import contextlib
import threading
from collections import defaultdict
from urllib.parse import urlsplit

from tests.support.cluster import Cluster


class Link:
    def __init__(self, port):
        self._port, self._whole, self._era = port, asyncio.Event(), 0
        self._whole.set()
        self.in_use, self._carrying = 0, set()

    def cut(self):
        self._whole.clear()

    def mend(self, forget):
        self._era += forget
        self._whole.set()

    async def carry(self, reader, writer):
        self._carrying.add(task := asyncio.current_task())  # or one whose end is gone would be collected
        task.add_done_callback(self._carrying.discard)
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            era = self._era
            await self._whole.wait()
            if era != self._era:
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            with contextlib.closing(far_writer):
                self.in_use += 1
                await asyncio.gather(
                    self._pump(reader, writer, far_writer, era), self._pump(far_reader, far_writer, writer, era)
                )
                self.in_use -= 1

    async def _pump(self, reader, back, onward, era):
        with contextlib.suppress(OSError):
            while (data := await reader.read(65536)) and await self._passes(era):
                onward.write(data)
                await onward.drain()
        if await self._passes(era):
            onward.close()
        else:
            back.transport.abort()

    async def _passes(self, era):
        await self._whole.wait()
        return era == self._era


class PartedCluster(Cluster):
    """A cluster whose links can be cut."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._links, self._servers = defaultdict(list), []  # by a process's name and the kind of its peer
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def route(self, name, peer, url):
        self._links[name, peer].append(link := Link(port := urlsplit(url).port))
        self._servers.append(server := self._run(asyncio.start_server(link.carry, "127.0.0.1", 0, backlog=1024)))
        return url.replace(f":{port}", f":{server.sockets[0].getsockname()[1]}")

    def links_in_use(self, name, peer):
        return [bool(link.in_use) for link in self._links[name, peer]]

    @contextlib.contextmanager
    def cut(self, name, peer, *, forget=False):
        """Cut a process off from a kind of peer. A daemon is cut off from the router that it is using."""
        links = [link for link in self._links[name, peer] if link.in_use] or self._links[name, peer]
        for link in links:
            self._loop.call_soon_threadsafe(link.cut)
        try:
            yield
        finally:
            for link in links:
                self._loop.call_soon_threadsafe(link.mend, forget)

    def end(self):
        super().end()
        self._run(self._close_links())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close_links(self):
        for server in self._servers:
            server.close()
        carrying = asyncio.all_tasks() - {asyncio.current_task()}
        for task in carrying:
            task.cancel()
        await asyncio.gather(*carrying, return_exceptions=True)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
