"""Both ends of the link between a daemon and its relay, in one process."""

import asyncio
import contextlib
import os
import random
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.sandboxes.docker.relay import link
from nightdesk.daemon.sandboxes.docker.relay.link import Link
from nightdesk.daemon.system import in_thread


def in_batches(frames):
    """Frames arrive several at a time, as they do from a busy engine."""
    held = bytearray()

    def flush():
        frames.feed_data(bytes(held))
        held.clear()

    def write(frame):
        if not held:
            asyncio.get_running_loop().call_later(0.005, flush)
        held.extend(frame)

    return write


@contextlib.asynccontextmanager
async def linked():
    near_frames, far_frames = asyncio.StreamReader(), asyncio.StreamReader()
    near, far = Link(in_batches(far_frames), is_relay=False), Link(in_batches(near_frames), is_relay=True)
    serving = asyncio.gather(near.serve(near_frames), far.serve(far_frames))
    async with asyncio.timeout(10):
        yield near
        while near._streams or far._streams:  # noqa: ASYNC110 (every pipe must close by itself)
            await asyncio.sleep(0.001)
    serving.cancel()
    await asyncio.wait([serving])


def read_all(pipe):
    return b"".join(iter(lambda: pipe.recv(2**16), b""))


def send_back_reversed(pipe):
    with pipe:
        pipe.sendall(read_all(pipe)[::-1])


def say_and_leave(pipe):
    with pipe:
        pipe.sendall(b"bye")


class Trap:
    def __reduce__(self):
        return os.getpid, ()


@settings(max_examples=8, deadline=None)
@given(st.lists(st.integers(0, 3 * link.WINDOW_BYTES), min_size=1, max_size=4))
def test_pipes_carry_every_byte_in_order_and_each_direction_ends_by_itself(sizes):
    def talk(pipe, data):
        with pipe:
            pipe.sendall(data)
            pipe.shutdown(socket.SHUT_WR)
            return read_all(pipe)

    async def exchange(near, size):
        (ours, theirs), data = socket.socketpair(), random.Random(size).randbytes(size)
        heard, _ = await asyncio.gather(in_thread(lambda: talk(ours, data)), near.call(send_back_reversed, (theirs,)))
        assert heard == data[::-1]

    async def run():
        async with linked() as near:
            await asyncio.gather(*(exchange(near, size) for size in sizes))

    asyncio.run(run())


def test_a_pipe_is_closed_once_one_side_has_left_though_the_other_stays():
    async def run():
        async with linked() as near:
            await near.call(say_and_leave, (theirs,))
        assert read_all(ours) == b"bye"

    ours, theirs = socket.socketpair()
    with ours:
        asyncio.run(run())


def test_errors_cross_and_code_does_not(tmp_path):
    async def run():
        async with linked() as near:
            with pytest.raises(FileNotFoundError, match="absent"):
                await near.call(os.stat, (tmp_path / "absent",))
            with pytest.raises(OSError, match="not plain data"):
                await near.call(Trap, ())
            with pytest.raises(OSError, match="not plain data"):
                await near.call(Exposure, ())
            assert await near.call(max, (tmp_path, tmp_path / "a")) == tmp_path / "a"

    asyncio.run(run())
