"""Write the manual's pages of commands, settings and routes from the code. `make docs` runs this."""

import ast
import inspect
import io
import json
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from unittest.mock import patch

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from nightdesk.cli.main import GROUPS
from nightdesk.daemon import options as daemon_options
from nightdesk.router.web.app import create_app
from nightdesk.shared.settings.main import Settings

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by `make docs` from the code. Don't edit it here. -->"
SHARED_OPTIONS = {"data": "", "config": " [--config FILE]", "as_json": " [--json]"}

COMMANDS = """\
# Commands

Each command follows `nightdesk`. Clients use the service whose data folder they are given (`--data DIR`, else
`NIGHTDESK_DATA`, else `~/.nightdesk`), or the one at `NIGHTDESK_URL` with `NIGHTDESK_API_TOKEN`. `--config` names
another settings file, and `--json` prints JSON. With the operator's token, you speak under your user name."""

SETTINGS = """\
# Settings

Settings are read at start from `nightdesk.toml` in the data folder. The file is optional, and must be UTF-8. An
environment variable overrides it: `router` under `[models]` is `NIGHTDESK_MODELS__ROUTER`, and lists and tables are
written as JSON. Defaults are in brackets. A channel is on once its credentials are set."""

ROUTES = """\
# Routes

[HTTP API](api.md) explains tokens, paging and errors. A running service describes every field at `/openapi.json`.
Only an operator may manage people and secrets, read the audit log, end a halt, or start a thinker."""


def pages() -> dict[Path, str]:
    parts = {"commands.md": commands_page(), "settings.md": settings_page(), "routes.md": routes_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in parts.items()}


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def code_list(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def commands_page() -> Iterator[str]:
    yield COMMANDS
    for title, commands in GROUPS.items():
        yield f"## {title}"
        yield "\n".join(line for command in commands for line in command_lines(command, str(command.name)))


def command_lines(command: click.Command, name: str) -> Iterator[str]:
    context = click.Context(command)
    arguments = "".join(f" {each.make_metavar(context)}" for each in command.params if isinstance(each, click.Argument))
    shared = "".join(SHARED_OPTIONS.get(str(each.name), "") for each in command.params)
    if not isinstance(command, click.Group) or command.invoke_without_command:
        yield f"- **`{name}{arguments}{shared}`**: {one_line(command.help)}"
    for option in command.params:
        if isinstance(option, click.Option) and option.name not in SHARED_OPTIONS:
            flags, text = option.get_help_record(context)
            yield f"  - `{flags}` {one_line(text)}".rstrip()
    if name == "daemon":  # it uses argparse, since it must also run as one file
        yield from daemon_lines()
    if isinstance(command, click.Group):
        for inner_name, inner in command.commands.items():
            yield from command_lines(inner, f"{name} {inner_name}")


def daemon_lines() -> Iterator[str]:
    with patch.dict(os.environ, COLUMNS="1000"), redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
        daemon_options.parse(["--help"])
    for flag, text in re.findall(r"^  (--\S+(?: \S+)?)\s+(.+)", shown.getvalue(), re.MULTILINE):
        yield f"  - `{flag}` {text}"


def settings_page() -> Iterator[str]:
    yield SETTINGS
    yield from section_blocks(Settings, "", {})


def section_blocks(section: type[BaseModel], path: str, shown: dict[tuple[type, str], str]) -> Iterator[str]:
    """Yield a section's keys, and then its inner sections. `shown` says where each key was first described."""
    title = "`[[rules]]`" if path == "rules" else f"`[{path}]`" if path else "Top level"
    lines, repeated, inner_sections = [], {}, {}
    for name, field in section.model_fields.items():
        owner = next(each for each in section.__mro__ if name in inspect.get_annotations(each))
        description, inner = comments_in(owner)[name], section_in(field.annotation)
        if not description and not inner:
            raise ValueError(f"Describe {owner.__name__}.{name} in a comment at the end of its line.")
        if (first := shown.setdefault((owner, name), title)) != title:
            repeated.setdefault(first, []).append(name)
        elif description:
            lines.append(f"- `{name}`{default_of(field)}: {description}{choices_of(field)}")
        if inner and inner is not section:
            key = f"{name}.NAME" if get_origin(field.annotation) is dict else name
            inner_sections.setdefault(inner, f"{path}.{key}".lstrip("."))
    lines += [f"- {code_list(names)}: As in {first}." for first, names in repeated.items()]
    yield f"## {title}"
    if section.__doc__ and path:
        yield one_line(section.__doc__)
    yield "\n".join(lines)
    for inner, inner_path in inner_sections.items():
        yield from section_blocks(inner, inner_path, shown)


def comments_in(section: type) -> dict[str, str]:
    """Return the comment at the end of each field's line, by the field's name."""
    source = textwrap.dedent(inspect.getsource(section))
    lines = source.encode().splitlines()  # ast counts columns in bytes
    return {
        ast.unparse(node.target): lines[node.end_lineno - 1][node.end_col_offset :].decode().strip(" #")
        for node in ast.parse(source).body[0].body
        if isinstance(node, ast.AnnAssign)
    }


def section_in(annotation: Any) -> type[BaseModel] | None:
    if inspect.isclass(annotation) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return " (required)"
    return "" if field.default in (None, [], {}) else f" (`{json.dumps(field.default)}`)"


def choices_of(field: FieldInfo) -> str:
    literals = [each for each in (field.annotation, *get_args(field.annotation)) if get_origin(each) is Literal]
    return f" One of {code_list(get_args(literals[0]))}." if literals else ""


def routes_page() -> Iterator[str]:
    yield ROUTES
    api = create_app(None, connections=1000).openapi()  # no route runs, so none needs a service
    topics: dict[str, list[str]] = {}
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            text = route_text(operation, api["components"]["schemas"])
            line = f"- **`{method.upper()} {spelled_out(path, operation)}`**: {text}"
            topics.setdefault(operation.get("tags", ["other"])[0], []).append(line)
    for topic, lines in topics.items():
        yield f"## {'MCP' if topic == 'mcp' else topic.capitalize()}"
        yield "\n".join(lines)


def spelled_out(path: str, operation: dict[str, Any]) -> str:
    """Return the path with each part that has only a few values replaced by those."""
    for each in operation.get("parameters", []):
        if each["in"] == "path" and (values := each["schema"].get("enum")):
            path = path.replace(f"{{{each['name']}}}", f"{{{'|'.join(values)}}}")
    return path


def route_text(operation: dict[str, Any], schemas: dict[str, Any]) -> str:
    text = one_line(operation["description"])  # every route needs a docstring
    query = [each["name"] for each in operation.get("parameters", []) if each["in"] == "query"]
    if query := [name for name in query if name not in ("after", "limit")]:
        text += f" Query: {code_list(query)}."
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
    for variant in body.get("anyOf", [body]):
        if "$ref" in variant:
            text += f" Body: {code_list(schemas[variant['$ref'].rpartition('/')[2]]['properties'])}."
    return text


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
