"""`nightdesk say`, and the conversation that it shares with `nightdesk chat`."""

import base64
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightdesk.cli import screen
from nightdesk.cli.client.http import Client, Json, UnreachableError, path
from nightdesk.cli.client.talk.activity import Activity
from nightdesk.cli.terminal import aside, show
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean

_WITH_WORK_TO_COME = ("pending", "dispatched", "forwarded")


class Conversation:
    """One thread, in the team's space or in the user's own."""

    def __init__(self, client: Client, thread: str | None, *, private: bool) -> None:
        self.client = client
        self.space = f"private:{client.person}" if private else spaces.TEAM
        self.thread = clean(thread or f"cli-{secrets.token_hex(3)}")
        self.written_in = self.thread  # where the last request went
        self.last_event: int | None = None  # that `wait` has read
        self.failed = False
        self.activity = Activity()
        self._sessions: set[str] = set()

    def command(self, name: str) -> str:
        """Return the command line that goes on with this conversation."""
        return self.client.command(name, "--thread", self.thread, *([] if self.space == spaces.TEAM else ["--private"]))

    def has(self, thread: str) -> bool:
        return thread == self.thread

    def started(self, session: str) -> str:
        return f"{session} is working on it, in the thread {self.thread}."

    def status(self) -> Json:
        status: Json = self.client.get(path("status"), thread=self.written_in)
        return status

    def send(self, text: str, files: Sequence[Path] = ()) -> str:
        if not text.strip():
            raise UserError("The request is empty")
        body = {"thread": self.thread, "text": clean(text), "sender": self.client.person, "space": self.space}
        return str(self.client.post(path("triggers"), body | ({"files": _attached(files)} if files else {}))["id"])

    def hears(self, kind: str, item: Json) -> bool:
        """Take note of any event, and return whether it is a trigger, message or session of this thread."""
        threads = item.get("threads", [item.get("thread")])
        ours = kind != "step" and item["space"] == self.space and any(map(self.has, threads))
        if ours or kind == "step":
            self.activity.see(kind, item)
        return ours

    def print(self, kind: str, item: Json, speaker: str | None = None) -> bool:
        """Show an event of this thread, if it is worth a line. Return whether it was a message."""
        if kind == "message" and item["state"] == "pending":
            screen.answer(item["text"], speaker)
            for file in item["files"]:
                save = self.client.command("download", file["id"])
                screen.note(f"Attached {file['name']} ({file['size']:,} bytes): {save}")
            return True
        if kind == "session" and item["state"] == "running" and item["id"] not in self._sessions:
            self._sessions.add(item["id"])
            screen.note(self.started(item["id"]))
        elif kind == "trigger" and item["kind"] != "report" and item["state"] in ("dropped", "ignored"):
            screen.note(f"No answer: {item['id']} was {item['state']}. {item['standing']['detail']}".rstrip())
        return False

    def wait(self, before: Json, trigger: str, speaker: str | None = None) -> None:
        """Print events until the thread is quiet, or the trigger has had its answer while other work goes on."""
        if not before["has_model"] and self.client.get(path("triggers", trigger))["state"] in _WITH_WORK_TO_COME:
            aside(f"The request is kept as {trigger}, and is taken up once the service has a model.")
            self.failed = True
            return
        with screen.progress(lambda: self.activity.describe() or "Waiting"):
            self._follow(self.last_event or before["last_event"], trigger, speaker)

    def _follow(self, after: int, trigger: str, speaker: str | None) -> None:
        last, state, failed = None, "pending", False
        for number, kind, item in self.client.follow(after, screen.note):
            self.last_event = number
            if self.hears(kind, item):
                state = item["state"] if item["id"] == trigger else state
                failed |= kind == "session" and item["state"] in ("failed", "stopped")
                if self.print(kind, item, speaker) and state == "forwarded":
                    break
                with suppress(UnreachableError):
                    last = last or self._last_event(settled=state not in _WITH_WORK_TO_COME)
            if last and number >= last:
                break
        self.failed |= failed if state in _WITH_WORK_TO_COME else state in ("failed", "dropped")

    def _last_event(self, *, settled: bool) -> int | None:
        """Return the event to read up to, or None while later events may still be part of the answer."""
        status = self.status()
        busy = (status["pending_triggers"] or status["working_sessions"]) and not status["halted"]
        return None if busy and not settled else int(status["last_event"])


def say(conversation: Conversation, text: str, files: Sequence[Path], *, wait: bool) -> int:
    status = conversation.status()
    trigger = conversation.send(text, files)
    warn(status)
    if not wait:
        show(trigger)
        return 0
    try:
        conversation.wait(status, trigger)
    except KeyboardInterrupt:
        aside(f"\nThe work goes on. To pick it up: {conversation.command('chat')}")
        return 130
    for session in conversation.client.items(path("sessions"), thread=conversation.thread, state="waiting"):
        if session["waiting_for"]:
            aside(f"To answer: {conversation.command('say')} TEXT")
    return int(conversation.failed)


def _attached(files: Sequence[Path]) -> list[Json]:
    from nightdesk.router.intake.incoming import MAX_FILES_BYTES  # slow to import

    attached, room = [], MAX_FILES_BYTES
    for file in files:
        try:
            with file.open("rb") as stream:
                content = stream.read(room + 1)
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}") from None
        if (room := room - len(content)) < 0:
            raise UserError(f"With {file}, the files are over the limit of {MAX_FILES_BYTES // 2**20} MiB")
        attached.append({"name": clean(file.name)[-200:], "content": base64.b64encode(content).decode()})
    return attached


def warn(status: Json) -> None:
    for problem in [] if status["starting"] else status["problems"]:
        aside(problem)
