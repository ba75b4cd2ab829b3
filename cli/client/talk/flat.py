"""The conversation of `nightdesk chat`, in which a new line goes to the Router and only a reply to a task."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightdesk.cli import screen
from nightdesk.cli.client.http import Client, Json, path
from nightdesk.cli.client.talk.conversation import Conversation
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline

_REPLY = re.compile(r"/reply(?:\s+(?P<task>s[0-9]+))?(?:\s+(?P<text>.*))?", re.DOTALL | re.IGNORECASE)
_LIVE = ["queued", "running", "waiting"]
_EARLIER = 5


class FlatChat(Conversation):
    """The named thread, and those that the service adds beside it while a task holds that one."""

    def __init__(self, client: Client, thread: str | None, *, private: bool) -> None:
        super().__init__(client, thread, private=private)
        self._threads = {self.thread}
        self._requests: dict[str, Json] = {}  # by their own id, and the first of each task also by its id
        self._last_sent = ""
        self._last_said: Json = {}

    def has(self, thread: str) -> bool:
        return thread in self._threads or thread.startswith(f"{self.thread}/")

    def earlier(self) -> list[Json]:
        lists = (self.client.items(path("messages"), **{name: self.thread}) for name in ("thread", "room"))
        found = {each["id"]: each for said in lists for each in said if each["space"] == self.space}
        return sorted(found.values(), key=lambda message: int(message["id"][1:]))[-_EARLIER:]

    def tasks(self) -> list[Json]:
        live = self.client.items(path("sessions"), state=_LIVE)
        return [each for each in live if each["space"] == self.space and any(map(self.has, each["threads"]))]

    def send(self, text: str, files: Sequence[Path] = ()) -> str:
        body = {"conversation": self.thread, "space": self.space, "text": clean(text)}
        if reply := _REPLY.fullmatch(clean(text)):
            if not reply["text"]:
                raise UserError("Say what to reply, as in /reply s3 yes")
            body |= {"reply_to": (reply["task"] or self._only_task()).lower(), "text": reply["text"]}
        self._last_sent = body["text"]
        placed = self.client.post(path("chat"), body, sender=self.client.person)
        self._threads.add(placed["thread"])
        self.written_in = placed["thread"]
        return str(placed["id"])

    def _only_task(self) -> str:
        if len(tasks := self.tasks()) != 1:
            listed = "".join(f"\n  {each['id']}: {headline(each['brief'], 60)}" for each in tasks)
            raise UserError(f"Say which task, as in /reply s3 yes. {len(tasks) or 'None'} here are running{listed}")
        return str(tasks[0]["id"])

    def hears(self, kind: str, item: Json) -> bool:
        ours = super().hears(kind, item)
        if ours and kind == "trigger" and item["kind"] != "report":
            self._requests[item["id"]] = item
            if item["session"]:
                self._requests.setdefault(item["session"], item)
        return ours

    def print(self, kind: str, item: Json, speaker: str | None = None) -> bool:
        """Show an event. An answer names its request, unless that is the last line that was typed."""
        if kind != "message" or item["state"] != "pending":
            return super().print(kind, item, speaker)
        last, self._last_said = self._last_said, item
        is_same = item["session"] and all(last.get(name) == item[name] for name in ("session", "text"))
        if is_same and last["thread"] != item["thread"]:  # a report goes to each thread that asked
            self._last_said = {}
            return True
        task: Json = {}
        with suppress(UserError):
            task = self.client.get(path("sessions", item["session"])) if item["session"] else {}
        request = next(filter(None, map(self._requests.get, [*item["triggers"], item["session"]])), None)
        if (asked := request["text"] if request else task.get("brief")) and asked != self._last_sent:
            by = f" ({task['id']})" if task else ""
            screen.note(f'In answer to "{headline(asked, 60)}"{by}:')
        super().print(kind, item, speaker)
        if task.get("question"):
            screen.note(f"To answer: /reply {task['id']} TEXT")
        return True

    def started(self, session: str) -> str:
        return f"{session} is working on it. To steer it: /reply {session} TEXT"
