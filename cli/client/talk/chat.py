"""`nightdesk chat`: an interactive conversation, with many tasks at once."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nightdesk.cli import screen
from nightdesk.cli.client.http import UnreachableError
from nightdesk.cli.client.talk.activity import Activity
from nightdesk.cli.client.talk.conversation import Conversation, warn
from nightdesk.cli.client.talk.flat import FlatChat
from nightdesk.cli.terminal import aside
from nightdesk.shared.base.errors import UserError

_SPEAKER = "nightdesk"


def run(conversation: FlatChat) -> int:
    status = conversation.status()
    typed = sys.stdin.isatty()
    keys = " /reply, /status and /stop work here. Ctrl-D leaves, and work goes on." if typed else ""
    aside(f"Thread {conversation.thread}.{keys}")
    warn(status)
    if not typed:
        return _run_piped(conversation)
    for message in conversation.earlier():
        conversation.print("message", message | {"state": "pending"}, f"{_SPEAKER} (earlier)")
    for session in conversation.tasks():
        conversation.hears("session", session)
    Prompt(conversation).run(status["last_event"])
    aside(f"\nTo pick it up again: {conversation.command('chat')}")
    return 0


def _run_piped(conversation: Conversation) -> int:
    """Send each line of piped input, waiting for its answer before the next, so that a script sees every answer."""
    for raw in sys.stdin.buffer:
        if line := raw.decode("utf-8-sig", "replace").strip():
            before = conversation.status()
            conversation.wait(before, conversation.send(line), _SPEAKER)
    return int(conversation.failed)


class Prompt:
    """Sends what is typed, while answers appear above the unfinished line."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._printing = threading.Lock()

    def run(self, after: int) -> None:
        with _editor(self._conversation.activity) as read:
            threading.Thread(target=self._listen, args=(after,), daemon=True).start()
            unsent = ""
            with suppress(KeyboardInterrupt, EOFError):
                while True:
                    line, unsent = read(unsent).strip(), ""
                    try:
                        if line:
                            self._conversation.send(line)
                    except UserError as error:
                        self._tell(f"Not sent: {error}")
                        unsent = line
            self._printing.acquire()  # never released: Python aborts if it exits while another thread is printing

    def _listen(self, after: int) -> None:
        while True:
            try:
                for number, kind, item in self._conversation.client.follow(after, self._tell):
                    after = number
                    if self._conversation.hears(kind, item):
                        with self._printing:
                            self._conversation.print(kind, item, _SPEAKER)
            except UnreachableError:
                continue
            except UserError as error:
                return self._tell(f"No more answers can be shown: {error}")

    def _tell(self, text: str) -> None:
        with self._printing:
            screen.note(text)


@contextmanager
def _editor(activity: Activity) -> Iterator[Callable[[str], str]]:
    """Yield a function that reads a line, starting from a draft. What is printed meanwhile goes above the line."""
    if not screen.is_terminal(sys.stdout):
        yield lambda draft: input()
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.formatted_text import StyleAndTextTuples
    from prompt_toolkit.patch_stdout import patch_stdout

    def prompt() -> StyleAndTextTuples:
        doing = not session.app.is_done and activity.describe()
        above: StyleAndTextTuples = [("ansicyan", screen.spinning(doing) + "\n")] if doing else []
        return [*above, ("bold", "> ")]

    session: PromptSession[str] = PromptSession(prompt, refresh_interval=0.25)
    with patch_stdout(raw=True):
        yield lambda draft: session.prompt(default=draft)
