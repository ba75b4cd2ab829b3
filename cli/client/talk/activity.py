"""Tracks what a thread's work is doing now, for the line that shows progress."""

import time

from nightdesk.cli.client.http import Json
from nightdesk.shared.base.text import headline

_ROUTER = "The Router is reading"


class Activity:
    """What is under way in a conversation. One Python thread may call `see` while another calls `describe`."""

    def __init__(self) -> None:
        self._doing: dict[str, str] = {}  # by pending trigger or working session
        self._since = 0.0

    def see(self, kind: str, item: Json) -> None:
        if not self._doing:
            self._since = time.monotonic()
        if kind == "step":
            if item["type"] == "reply" and item["content"].strip() and item["trajectory"] in self._doing:
                self._doing[item["trajectory"]] = f"{item['trajectory']}: {headline(item['content'], 60)}"
        elif kind == "trigger" and item["state"] == "pending":
            self._doing[item["id"]] = _held_up(item) or _ROUTER
        elif kind == "session" and item["state"] in ("queued", "running", "waiting") and not item["waiting_for"]:
            last = self._doing.get(item["id"], "")
            working = last if last.startswith(f"{item['id']}: ") else f"{item['id']} is working"
            self._doing[item["id"]] = _held_up(item) or working
        else:
            self._doing.pop(item["id"], None)

    def describe(self) -> str:
        """Return the time taken and the latest activity, or "" when nothing is under way."""
        if not (doing := list(dict.fromkeys(self._doing.copy().values()))):
            return ""
        minutes, seconds = divmod(int(time.monotonic() - self._since), 60)
        return f"{minutes}:{seconds:02} {doing[-1]}" + (f" (+{len(doing) - 1})" if doing[1:] else "")


def _held_up(item: Json) -> str | None:
    return f"{item['id']} is {item['standing']['label']}" if item["standing"]["tone"] == "waiting" else None
