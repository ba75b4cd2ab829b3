"""Reads the rules in the agent files' rules/*.toml, which are tried after those in the settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from pydantic import ValidationError

from nightdesk.router.intake.filtering import slow_rules
from nightdesk.shared.base import patterns, written_files
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AgentFile
from nightdesk.shared.domain.team import agent_files
from nightdesk.shared.domain.team.persona import Changes
from nightdesk.shared.settings.rules import Rule
from nightdesk.shared.settings.section import Section

FOLDER = "rules/"
MAX_CHARS = 100_000
_PATH = re.compile(r"rules/[^/.][^/]*\.toml")


class _File(Section):
    rules: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Parsed:
    rules: Sequence[Rule]
    faults: Sequence[str]


_parsed: dict[str, tuple[str, Parsed]] = {}  # by path, with the digest


def is_rules(path: str) -> bool:
    return bool(_PATH.fullmatch(path))


def parse(path: str, text: str) -> Parsed:
    """Parse a rules file. Each rule's name gains its file's, so none can pose as a built-in reason for a drop."""
    if len(text) > MAX_CHARS:
        raise UserError(f"{path} is longer than the limit of {MAX_CHARS:,} characters")
    file = written_files.Toml(path, text)
    try:
        rules = _File.model_validate(file.values).rules
    except ValidationError as error:
        raise UserError(file.faults(error.errors(), "no such key")) from None
    if sum(patterns.size(rule.text) for rule in rules if rule.text) > patterns.MAX_SIZE:
        raise UserError(f"{path}: the counts of repeats in its patterns are too large")
    doubts = (
        file.fault(("rules", number, key), cause) for number, rule in enumerate(rules) for key, cause in rule.doubts()
    )
    named = [rule.model_copy(update={"name": f"{path.removeprefix(FOLDER)}:{rule.name}"}) for rule in rules]
    return Parsed(named, list(islice(doubts, written_files.MOST_FAULTS)))


def current(tx: Tx, changes: Changes | None = None) -> list[Rule]:
    """Return the files' rules, with `changes` applied, in the order of the files' names. A broken file has none."""
    by_path = {path: parsed.rules for path, parsed in _files(tx).items()}
    by_path |= {path: parse(path, text or "").rules for path, text in (changes or {}).items() if is_rules(path)}
    return [rule for path in sorted(by_path) for rule in by_path[path]]


def problems(tx: Tx) -> list[str]:
    faults = [f"{fault}." for parsed in _files(tx).values() for fault in parsed.faults]
    for entry in agent_files.files(tx, FOLDER):
        if not is_rules(entry.path) and re.fullmatch(r"(?i)rules/[^.].*\.toml(\.txt)?", entry.path):
            faults.append(f"{entry.path} is not read: a file of rules must be named rules/NAME.toml.")
    return [*faults, *slow_rules.problems(current(tx))]


def _files(tx: Tx) -> Mapping[str, Parsed]:
    with tx.everywhere():  # no model reads a rule, so rules hold in public spaces too
        return {entry.path: _load(tx, entry) for entry in agent_files.files(tx, FOLDER) if is_rules(entry.path)}


def _load(tx: Tx, entry: AgentFile) -> Parsed:
    """Parse the file, or reuse the last result. In a file that is not UTF-8, the rules that are ASCII still apply."""
    digest, parsed = _parsed.get(entry.path, (None, None))
    if parsed is None or digest != entry.digest:
        misread = agent_files.encoding_fault(tx, entry.path)
        try:
            parsed = parse(entry.path, agent_files.text(tx, entry.path) or "")
            parsed = Parsed(parsed.rules, [misread]) if misread else parsed
        except UserError as error:
            parsed = Parsed([], [f"{misread or error}. None of its rules apply"])
        _parsed[entry.path] = entry.digest, parsed
    return parsed
