"""Questions for the machine's owner, answered at the daemon's terminal or from another one.

An open question is the file `ID.question`, and its answer is `ID.answer`. An answer names its question's
random id, so it can't land on a request that the service swapped in meanwhile.
"""

import asyncio
import contextlib
import re
import secrets
import sys
from pathlib import Path

from nightdesk.daemon.isolation import RefusedError
from nightdesk.daemon.system import discard

MOST_QUESTIONS = 20
LONGEST_QUESTION = 20_000
PATIENCE_SECONDS = 12 * 3600


class Questions:
    def __init__(self, data: Path) -> None:
        self._folder = data / "questions"
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def forget(self) -> None:
        """Delete all open questions. A new daemon asks again for the jobs that the service still wants."""
        discard(*self._folder.iterdir())

    def open(self) -> list[str]:
        texts = []
        for path in sorted(self._folder.glob("*.question")):
            with contextlib.suppress(FileNotFoundError):
                texts.append(path.read_text("utf-8"))
        return texts

    def answer(self, question: str, *, allow: bool) -> bool:
        """Record the owner's answer. Return False if no such question is open."""
        if not (re.fullmatch("[0-9a-f]+", question) and (self._folder / f"{question}.question").exists()):
            return False
        (self._folder / f"{question}.answer").write_text("allow" if allow else "deny")
        return True

    def pose(self, action: str, detail: str) -> str:
        if len(detail) > LONGEST_QUESTION:
            raise RefusedError("This needs the machine's owner's approval, and is too long for them to read.")
        if len(self.open()) >= MOST_QUESTIONS:
            raise RefusedError("The machine's owner has too many questions open already.")
        while (self._folder / f"{(question := secrets.token_hex(3))}.question").exists():
            pass
        lines = [f"  | {visible(line)}" for line in detail.split("\n")] if detail else []
        text = "\n".join([f"Nightdesk asks to {visible(action)}", *lines, f"The id of this question is {question}."])
        (self._folder / f"{question}.question").write_text(text, "utf-8")
        print(f"\n{text}\nType 'allow {question}' or 'deny {question}'.", flush=True)
        return question

    async def wait(self, question: str, withdrawn: asyncio.Event) -> str:
        """Wait for the answer, and return "approved", "denied", "withdrawn" or "expired"."""
        answer = self._folder / f"{question}.answer"
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not withdrawn.is_set():
                    if word := answer.exists() and answer.read_text():
                        return "approved" if word == "allow" else "denied"
                    await asyncio.sleep(0.2)
            return "withdrawn"
        except TimeoutError:
            return "expired"
        finally:
            discard(self._folder / f"{question}.question", answer)

    def read_terminal(self) -> None:
        """Record the answers typed at the terminal. Blocks until the terminal closes."""
        with contextlib.suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as terminal:
            for line in terminal:
                typed = re.fullmatch(r"(allow|deny) +(\w+)", line.decode(errors="replace").strip())
                if not (typed and self.answer(typed[2], allow=typed[1] == "allow")):
                    print("Type 'allow ID' or 'deny ID', with the id of an open question.", flush=True)


def visible(text: str) -> str:
    """Escapes whatever could hide part of a command: control codes, direction marks, odd spaces."""
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)
