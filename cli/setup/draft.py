"""Turns answers into settings, and into a commented `nightdesk.toml`."""

import os
import re
import tomllib
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_settings import SettingsError

from nightdesk.cli import folder
from nightdesk.cli.setup import questions
from nightdesk.cli.setup.questions import Answers
from nightdesk.cli.terminal import local_user
from nightdesk.shared.base.errors import UserError, describe_invalid, in_plain_words
from nightdesk.shared.settings.main import PERSON, PREFIX, Settings

_MAIL = f"{PREFIX}EMAIL__"
_HEAD = """\
# Nightdesk's settings, read at start. Every key is in docs/reference/settings.md.
# A variable overrides this file: router under [models] is NIGHTDESK_MODELS__ROUTER.
# After a change, run `nightdesk doctor` and restart the service.
"""
_TABLES = {
    "models": "Models are named as litellm names them, and must be able to call tools.",
    "sandbox": "auto is Docker, else bubblewrap. host is no sandbox at all. See docs/reference/sandboxes.md.",
    "budget": "Work waits once a cap is spent. See docs/how-to/share-with-a-team.md.",
    "backup": "Keep the private key elsewhere: no backup opens without it. See docs/how-to/back-up.md.",
    "people": "Members, each with their accounts in the channels. See docs/reference/channels.md.",
} | {name: f"See docs/how-to/channels/{name}.md." for name in questions.BY_CHANNEL}


def text(answers: Answers) -> str:
    asked = questions.every()
    tables: dict[str, list[str]] = {"": []}
    accounts = []
    for key, answer in answers.items():
        table, _, name = key.rpartition(".")
        if name == "account":
            accounts.append(f"{table}:{answer}")
        elif name == "repositories":
            names = dict.fromkeys(answer.replace(",", " ").split())
            mode = ["# mention, observe, proactive or investigate", 'mode = "mention"']
            tables |= {f"{key}.{_pair(each, 0).removesuffix(' = 0')}": mode for each in names}
        elif name != "provider":
            tables.setdefault(table, []).extend([f"# {asked[key].text}", _pair(name, _typed(key, answer))])
    if accounts:
        tables["people"] = [_pair(local_user() if re.match(PERSON, local_user()) else "operator", accounts)]
    parts = [_HEAD]
    for table, lines in tables.items():
        comment = [f"# {_TABLES[table]}"] if table in _TABLES else []
        parts.append("\n".join([*comment, *([f"[{table}]"] if table else []), *lines, ""]))
    return "\n".join(parts)


def _pair(name: str, value: object) -> str:
    return tomli_w.dumps({name: value}).strip()


def _typed(key: str, answer: str) -> object:
    if key == questions.BACKUP.key:
        return re.split(r"\s*,\s*(?=age1|ssh-)", answer)  # an SSH key's comment may hold a comma
    if not key.endswith(("_usd", "port")):
        return answer
    if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", answer):
        raise UserError(f"{key} must be a number, in digits")
    return float(answer) if "." in answer else int(answer)


def settings(answers: Answers, *, mail: bool) -> Settings:
    """Return the settings as the service would read the drafted file in this environment.

    Mail's variables are read only with `mail`: a password may be set while its server is still to be asked for.
    """
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if not mail and name.startswith(_MAIL)}
    try:
        return _parse(answers)
    except ValidationError as error:
        faults = describe_invalid(error.errors(), "no such setting")
        raise UserError(f"Bad setting in a {PREFIX} variable: {faults}") from None
    finally:
        os.environ.update(hidden)


def validate(answers: Answers, key: str) -> None:
    """Raise `UserError` if the answer for `key` is invalid, ignoring faults due to answers still to come."""
    try:
        _parse(answers)
    except ValidationError as error:
        path = tuple(key.split("."))
        if own := [fault for fault in error.errors() if fault["loc"][: len(path)] == path]:
            cause = "at most 40 characters, on one line" if key == "name" else in_plain_words(own[0])
            raise UserError(f"{key}: {cause}") from None


def _parse(answers: Answers) -> Settings:
    values: dict[str, Any] = tomllib.loads(text(answers))
    for role in {"router", "worker", "embedding"} & set(models := values.get("models", {})):
        models[role] = {"name": models[role]}  # so that a variable can add to it
    try:
        return Settings(**values)
    except SettingsError as error:
        raise UserError(f"A NIGHTDESK_ variable for a list or a table must be JSON ({error})") from None


def save(file: Path, content: str, *, replace: bool) -> Path | None:
    """Write the file so that only its owner can read it. Return where any file that it replaced is kept."""
    try:
        if not (replace and file.exists()):
            _create(file, content.encode())
            return None
        copies = (file.with_name(f"{file.name}.{number}") for number in count(1))
        kept = next(copy for copy in copies if not os.path.lexists(copy))
        _create(kept, file.read_bytes())
        folder.write(file.parent, file.name, content.rstrip("\n"))
        return kept
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}") from None


def _create(file: Path, content: bytes) -> None:
    with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(content)
