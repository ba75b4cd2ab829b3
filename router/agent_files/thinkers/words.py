"""Parses a thinker's commands. Their clients pass the words on as they are."""

import argparse
from typing import Any, NoReturn

from nightdesk.router.agent_files.thinkers.folder import trajectory
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.history import stream
from nightdesk.shared.settings import roles


class WantsInputError(Exception):
    """The client is to send the request again with its standard input, which it otherwise leaves unread."""


class Arguments(argparse.Namespace):
    stdin: str | None

    def input(self) -> str:
        if self.stdin is None:
            raise WantsInputError
        return self.stdin

    def text_or_input(self) -> str:
        if not (text := " ".join(self.text) or self.input()).strip():
            raise UserError("the text is empty")
        return text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")


def parse(request: bytes) -> Arguments:
    count, _, rest = request.decode(errors="replace").partition("\0")
    if not (count.isascii() and count.isdigit() and len(count) < 8):
        raise UserError("the request is malformed")
    *words, stdin = rest.split("\0", int(count))
    name = " ".join(words[:2]) if " ".join(words[:2]) in _COMMANDS else "".join(words[:1])
    if name not in _COMMANDS:
        raise UserError(f"the commands are {', '.join(_COMMANDS)}")
    parser = _Parser(prog=name, add_help=False)
    for argument in _COMMANDS[name]:
        parser.add_argument(*argument.split(), **_ARGUMENTS[argument])
    parsed = Arguments(command=name, stdin=stdin[1:] if stdin else None)
    parser.parse_intermixed_args(words[name.count(" ") + 1 :], parsed)
    return parsed


def _trajectory(name: str) -> str:
    try:
        return trajectory(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


_ARGUMENTS: dict[str, dict[str, Any]] = {
    "traj": {"nargs": "?", "default": stream.ROOT, "type": _trajectory, "metavar": "ID"},
    "id": {},
    "name": {},
    "text": {"nargs": "*"},
    "-n": {"type": int, "default": 10},
    "--type": {},
    "--raw": {"action": "store_true"},
    "--field": {"action": "extend", "nargs": "+", "default": []},
    "--reply-to": {},
    "-m --model": {"default": roles.LIGHT},
    "-s --system": {"default": ""},
    "-M --messages": {},
}
_COMMANDS = {
    "traj append": ["traj", "--field"],
    "traj tail": ["traj", "-n", "--type", "--raw"],
    "traj cat": ["traj", "--type", "--raw"],
    "traj last": ["traj", "--field", "--type", "--raw"],
    "traj show": ["id", "--raw"],
    "traj search": ["text", "--type", "--raw"],
    "traj count": ["traj", "--type"],
    "traj exists": ["traj"],
    "chat reply": ["name", "text", "--reply-to"],
    "mem add": ["text", "--type"],
    "mem search": ["text"],
    "mem list": [],
    "mem show": ["id"],
    "mem forget": ["id"],
    "llm": ["text", "-m --model", "-s --system", "-M --messages"],
    "shellm": ["text"],
}
