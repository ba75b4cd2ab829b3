"""Takes a person's browser to a provider and back: to a port on this machine, or by an address that they paste."""

import asyncio
import sys
import threading
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

from aiohttp import web
from mcp.client.oauth import OAuthError, PreRegistrationRequiredError, Tokens

from nightdesk.cli.terminal import aside, show
from nightdesk.router.access.oauth import providers
from nightdesk.router.access.oauth.logins import Wanted
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Settings

_PATIENCE_SECONDS = 900


async def log_in(settings: Settings, wanted: Wanted, port: int) -> Tokens:
    redirect = f"http://localhost:{port}/"
    flow = providers.Flow(settings, wanted.client, wanted.target, redirect)
    try:
        pending = await flow.begin()
        return await flow.finish(pending, await _way_back(pending.url, pending.state, port))
    except PreRegistrationRequiredError as error:
        remedy = f"Register one there with the redirect address {redirect}, and set its `client_id`"
        raise UserError(f"{error.issuer} registers no clients by itself. {remedy}") from None
    except OAuthError as error:
        raise UserError(f"The login failed: {providers.cause(error, wanted.client)}") from None


async def _way_back(url: str, state: str, port: int) -> str:
    """Return the address that the browser ends at. One without this trip's `state` is not it."""
    loop = asyncio.get_running_loop()
    back: asyncio.Future[str] = loop.create_future()

    def take(address: str) -> bool:
        with suppress(ValueError):
            if parse_qs(urlsplit(address).query).get("state") == [state] and not back.done():
                back.set_result(address)
                return True
        return False

    async def visited(request: web.Request) -> web.Response:
        if not take(f"http://localhost:{port}{request.raw_path}"):
            raise web.HTTPBadRequest(text="This is not the login that Nightdesk is waiting for.")
        return web.Response(text="You can close this page. The terminal says how the login went.")

    def pasted(line: str) -> None:
        if not take(line):
            aside("That is not it. Paste the whole address, which starts with http://localhost and has state= in it.")

    def read_lines() -> None:
        # Unbuffered, or this thread would hold a lock on stdin that Python wants when it exits.
        with suppress(RuntimeError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
            for line in lines:
                loop.call_soon_threadsafe(pasted, line.decode(errors="replace").strip())

    (app := web.Application()).router.add_get("/", visited)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            raise UserError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port") from None
        aside("Open this in a browser, and log in with the account that the agent is to use:")
        show(url)
        aside("If the browser is on another machine, it ends on a page that fails. Paste that page's address here.")
        threading.Thread(target=read_lines, daemon=True).start()
        return await asyncio.wait_for(back, _PATIENCE_SECONDS)
    except TimeoutError:
        raise UserError(f"Nobody logged in within {_PATIENCE_SECONDS // 60} minutes") from None
    finally:
        await runner.cleanup()
