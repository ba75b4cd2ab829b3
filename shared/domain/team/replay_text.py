"""A replay's report for people, from its JSON. The command and a proposal's approval word it alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from nightdesk.shared.base.text import headline


def lines(report: Mapping[str, Any], most: int) -> Iterator[str]:
    differences = report["differences"]
    lost = sum(each["lost"] for each in differences)
    if report["stopped"]:
        yield f"The replay is incomplete, because {report['stopped']}"
    if lost:
        yield f"{_count(lost, 'request')} would be dropped or left unanswered."
    yield f"Replayed {_count(report['triggers'], 'trigger')}, of which {len(differences):,} would go differently."
    if report["calls"]:
        cost = f"{report['tokens']:,} tokens" + (f", ${report['usd']:.4f}" if report["usd"] else "")
        yield f"The model decided {report['asked']:,} of them again, in {_count(report['calls'], 'call')} ({cost})."
    for each in differences[:most]:
        note = " (today's rules do so too)" if each["already"] else ""
        where = f"{headline(each['sender'], 40)} in {headline(each['thread'], 40)} ({each['space']})"
        yield f"{'!' if each['lost'] else '-'} {each['trigger']}, {where}: {headline(each['text'], 100)}"
        words = f": {headline(each['words'], 100)}" if each["words"] else ""
        yield "    " + headline(f"{each['before']} -> {each['after']}{note}{words}", 300)
    if len(differences) > most:
        yield f"... and {len(differences) - most:,} more."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
