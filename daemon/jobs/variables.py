"""The variables that every command and a project's setup get. None of them is a secret."""

import contextlib
import json
import os
import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from nightdesk.daemon.isolation import Folders, RefusedError, Sandbox
from nightdesk.daemon.jobs import files
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.network import trust
from nightdesk.daemon.protocol.frames import Command, Run
from nightdesk.daemon.system import script

_EACH_ONCE = '/BEGIN CERT/ { one = "" } { one = one $0 "\\n" } /END CERT/ && !seen[one]++ { printf "%s", one }'


def prelude(session: Session, sandbox: Sandbox, frame: Run, *, proxied: bool) -> bytes:
    """Return shell text that sets the variables, for a script's first line. A running sandbox gets changes too."""
    if not all(re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) for name in frame.variables):
        raise RefusedError("A variable's name must be letters, digits and underscores.")
    inside = sandbox.inside(session.root)
    text = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in frame.variables.items())
    if frame.authority and proxied and sandbox.isolated:
        text += _trust(session, inside, frame, has_own=sandbox.kind == "docker")
    if frame.repositories and session.access.mirrors:
        _keep(session, "gitconfig", _git_settings(frame.repositories, session.access.mirrors))
        included = shlex.quote("'" + f"include.path={inside.control / 'gitconfig'}".replace("'", "'\\''") + "'")
        text += f'export GIT_CONFIG_PARAMETERS={included}"${{GIT_CONFIG_PARAMETERS:+ $GIT_CONFIG_PARAMETERS}}"\n'
    if not text:
        return b""
    _keep(session, "variables.sh", text)
    line = f". {_quoted(inside.control / 'variables.sh')}; "
    if isinstance(frame.operation, Command) and re.search(r"\s--cert[ =]|PIP_CERT=", frame.operation.command):
        line += "unset REQUESTS_CA_BUNDLE CURL_CA_BUNDLE; "  # pip would put them above what it is told
    return os.fsencode(line)


def _git_settings(repositories: dict[str, str], mirrors: str) -> str:
    """Return settings that send git to the mirror for each granted repository's usual addresses, with SSH's."""
    text = "[protocol]\nversion = 2\n"  # in which a client names the pull request that it wants
    for name, address in repositories.items():
        host, path = urlsplit(address).hostname, name.partition("/")[2]
        usual = address, f"git@{host}:{path}", f"ssh://git@{host}/{path}"
        text += f"[url {json.dumps(f'{mirrors}/{name}')}]\n"
        text += "".join(f"insteadOf = {json.dumps(form)}\n" for form in sorted({*usual, *map(str.lower, usual)}))
    return text


def _trust(session: Session, inside: Folders, frame: Run, *, has_own: bool) -> str:
    """Return shell text that has tools trust the proxy's authority, the machine's, and an image's or a setting's."""
    _keep(session, "authorities.pem", trust.machines_authorities() + frame.authority)
    bundle, text = inside.control / "authorities.pem", ""
    if has_own or frame.variables.keys() & trust.VARIABLES:
        sources = " ".join([*(f'"${name}"' for name in trust.VARIABLES), *trust.BUNDLES, _quoted(bundle)])
        ours, settings = _quoted(bundle), _quoted(inside.control / "variables.sh")
        merged = _quoted(bundle := inside.spool / "authorities.pem")
        text = (
            f"[ {merged} -nt {ours} ] && [ {merged} -nt {settings} ] || (\n"
            f'    all() {{ for file in {sources}; do [ -f "$file" ] && cat "$file" && echo; done; }}\n'
            f"    {{ all | awk '{_EACH_ONCE}' || all; }} >{merged}.$$ && mv -f {merged}.$$ {merged}\n"
            ") 2>/dev/null\n"
        )
    _keep(session, "wgetrc", f"ca_certificate = {bundle}\n")
    _keep(session, "node-proxy.cjs", script("node-proxy.cjs"))
    return (
        f"{text}export {' '.join(f'{name}={_quoted(bundle)}' for name in trust.VARIABLES)}\n"
        f"export SYSTEM_WGETRC={_quoted(inside.control / 'wgetrc')}\n"
        f'export NODE_OPTIONS="--require {inside.control}/node-proxy.cjs${{NODE_OPTIONS:+ $NODE_OPTIONS}}"\n'
    )


def _keep(session: Session, name: str, text: str) -> None:
    """Write a file that jobs may be reading: replace it whole, and only if it has changed."""
    path, content = session.folders.control / name, files.utf8(text, "variable")
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return
    session.put(f"{name}.new", content)
    path.with_name(f"{name}.new").replace(path)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
