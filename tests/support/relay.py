"""Carries connections between two addresses, as a proxy does: `relay.py FROM TO [CERTIFICATE]`.

An address is HOST:PORT or the path of a unix socket, which is how a network namespace is left.
"""

import asyncio
import contextlib
import ssl
import sys


async def pump(reader, writer):
    with contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


async def main(source, target, certificate=None):
    async def carry(reader, writer):
        opening = asyncio.open_unix_connection(target) if "/" in target else asyncio.open_connection(*target.split(":"))
        far_reader, far_writer = await opening
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    tls = certificate and ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    if tls:
        tls.load_cert_chain(certificate)
    if "/" in source:
        server = await asyncio.start_unix_server(carry, source)
    else:
        server = await asyncio.start_server(carry, *source.split(":"), ssl=tls)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
