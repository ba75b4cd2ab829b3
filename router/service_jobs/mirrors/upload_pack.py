"""Answers git's requests for a fetch, after bringing the mirror up to date for them.

Each request stands alone, since the next one may go to another router.
"""

import re
from collections.abc import AsyncIterator

from nightdesk.router.channels.forge.mirrors import COMMITS, Mirror
from nightdesk.shared.settings.channel_registry import ChannelSpec

_MOST_ADDED = 20  # refs or commits that one request may have fetched singly
_DAMAGED = b"possible repository corruption on the remote side."
_ID = "[0-9a-f]{40}"


def packet(text: str) -> bytes:
    return b"%04x%b" % (len(text.encode()) + 4, text.encode())


async def prepare(mirror: Mirror, forge: ChannelSpec, request: bytes | None, protocol: str) -> None:
    """Fetch what the request asks about. None is a client's first request, which in version 2 lists no refs."""
    if request is None:
        if "version=2" not in protocol:
            await mirror.update()
        return
    text = request.decode("latin-1")
    if "command=ls-refs" in text:
        await mirror.update()
        refs = re.findall(f"ref-prefix ({forge.pull_ref.format('[0-9]{1,12}')}|{COMMITS}{_ID})\n", text)
    elif missing := await mirror.missing(set(re.findall(f"want ({_ID})", text))):
        await mirror.update()
        refs = [COMMITS + commit for commit in await mirror.missing(missing)]
    else:
        return
    for ref in refs[:_MOST_ADDED]:
        await mirror.add(ref)


async def answer(mirror: Mirror, request: bytes | None, protocol: str) -> AsyncIterator[bytes]:
    if request is None and "version=2" not in protocol:
        yield packet("# service=git-upload-pack\n") + b"0000"
    command = ["upload-pack", "--stateless-rpc", *(["--advertise-refs"] if request is None else []), "git"]
    async with mirror.started(command, request or b"", GIT_PROTOCOL=protocol) as (process, _):
        while process.stdout and (piece := await process.stdout.read(2**18)):
            if _DAMAGED in piece[-100:]:
                await mirror.check()  # so that the next try works
            yield piece
