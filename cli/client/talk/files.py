"""`nightdesk download`: saves a file that a Worker attached."""

from pathlib import Path
from urllib.parse import unquote

from nightdesk.cli.client.http import Client, path
from nightdesk.cli.terminal import inert, show
from nightdesk.shared.base.errors import UserError


def download(client: Client, ref: str, target: Path | None) -> None:
    response = client.request("GET", path("files", ref))
    if target is None or target.is_dir():
        # The model chose the name, so it may neither leave the folder nor become a dotfile that tools obey.
        name = Path(unquote(response.headers["content-disposition"].partition("''")[2])).name
        target = (target or Path()) / (inert(name).lstrip(".") or ref)
    try:
        with target.open("xb") as file:
            file.write(response.content)
    except OSError as error:
        raise UserError(f"Cannot save {target}: {error.strerror}. Pass another place with --to") from None
    show(f"Saved {target} ({len(response.content):,} bytes).")
