"""Takes an image, variables and create commands from a `devcontainer.json`, and nothing that reaches the host."""

import json
import re
import shlex
from pathlib import PurePosixPath
from typing import Any

CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
_LEFT_OUT = {
    "build": "the Dockerfile build",
    "dockerFile": "the Dockerfile build",
    "dockerComposeFile": "Compose and its services",
    **{key: key for key in ("initializeCommand", "postStartCommand", "postAttachCommand", "mounts", "runArgs")},
    **{key: key for key in ("privileged", "capAdd", "securityOpt")},
}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
_OF_THE_CONTAINER = re.compile(r"\$\{containerEnv:([A-Za-z_]\w*)(?::([^${}]*))?\}", re.ASCII)
_OF_THE_HOST = re.compile(r"\$\{(?:localEnv|env):[^:}]*\}")


class Devcontainer:
    """The file of the project that jobs find at `folder`. Every fault is a ValueError."""

    def __init__(self, text: str, folder: str) -> None:
        for pattern in (_COMMENT, _LAST_COMMA):
            text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
        try:
            self._values: dict[str, Any] = json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(self._values, dict):
            raise ValueError("it must hold one object")
        self._folder = folder

    def image(self) -> str | None:
        if not isinstance(image := self._values.get("image") or "", str):
            raise ValueError("image must be a string")
        return self._filled(image) or None

    def setup(self) -> str | None:
        """Return shell text that runs the create commands in order, until one fails."""
        return " && ".join(filter(None, (self._command(key) for key in CREATE_COMMANDS))) or None

    def variables(self) -> list[tuple[str, str | None]]:
        """Return each name with its value as a shell word, or with None if it is to be unset."""
        return [
            (name, None if value is None else self._word(value))
            for name, value in self._variables()
            if not _OF_THE_HOST.search(value or "")
        ]

    def left_out(self) -> list[str]:
        found = [words for key, words in _LEFT_OUT.items() if self._values.get(key)]
        if isinstance(features := self._values.get("features"), dict) and features:
            names = (re.split("[:@]", name.rpartition("/")[2])[0] for name in features)
            found.insert(0, f"features ({', '.join(names)})")
        found += [f"the variable {name}" for name, value in self._variables() if _OF_THE_HOST.search(value or "")]
        return list(dict.fromkeys(found))

    def _variables(self) -> list[tuple[str, str | None]]:
        found = []
        for key in ("containerEnv", "remoteEnv"):
            values = self._values.get(key) or {}
            if not isinstance(values, dict) or any(isinstance(value, dict | list) for value in values.values()):
                raise ValueError(f"{key} must be an object of strings")
            for name, value in values.items():
                found.append((name, value if value is None or isinstance(value, str) else json.dumps(value)))
        return found

    def _command(self, key: str) -> str:
        if not isinstance(value := self._values.get(key), dict):
            return self._one_command(key, value)
        commands = [*filter(None, (self._one_command(key, each) for each in value.values()))]
        started = "".join(f'{command} & set -- "$@" $!; ' for command in commands)
        return started and f"(set --; {started}s=0; for p; do wait $p || s=$?; done; exit $s)"

    def _one_command(self, key: str, value: object) -> str:
        if not value:
            return ""
        if isinstance(value, str):
            return f"/bin/sh -c {self._word(value)}"
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            return " ".join(["env", *map(self._word, value)])
        raise ValueError(f"{key} must be a string, a list of strings, or an object of those")

    def _word(self, text: str) -> str:
        """Return the text as one shell word, in which only references to the sandbox's variables are expanded."""
        first, *rest = _OF_THE_CONTAINER.split(self._filled(text))
        word = shlex.quote(first)
        for name, default, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            otherwise = re.sub(r'([`"\\])', r"\\\1", default or "")
            word += f'"${{{name}:-"{otherwise}"}}"{shlex.quote(after)}'
        return word

    def _filled(self, text: str) -> str:
        """Fill in the references that are known now. The host's variables count as unset, and its folder as ours."""

        def value(found: re.Match[str]) -> str:
            kind, _, argument = found[1].partition(":")
            if kind in ("localEnv", "env"):
                return argument.partition(":")[2]
            if kind in ("localWorkspaceFolder", "containerWorkspaceFolder"):
                return self._folder
            if kind in ("localWorkspaceFolderBasename", "containerWorkspaceFolderBasename"):
                return PurePosixPath(self._folder).name
            return "nightdesk" if kind == "devcontainerId" else found[0]

        return _REFERENCE.sub(value, text)
