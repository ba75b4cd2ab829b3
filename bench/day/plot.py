"""One picture of the parts `day` and `stress`, drawn from their tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture

from nightdesk.bench.results import Figure, Table

_COLOURS = ("#9ecae1", "#2171b5")
_DAY = {
    "Completion of a task, seconds": ["Completion p50", "Completion p95"],
    "Answer to a follow-up or question, seconds": ["First response p50", "First response p95"],
    "Cost of the day, USD": ["Cost, USD"],
}
_STRESS = {
    "Flood: a direct request's wait, seconds": ["Wait p50", "Wait p95"],
    "Flood: model calls": ["Sift calls", "Router calls"],
    "Flood: triggers left when it ends": ["Undecided", "Backlog"],
}


def draw(tables: Mapping[str, list[Table]], file: Path) -> None:
    parts = [part for part in ("day", "stress") if part in tables]
    picture = Picture(figsize=(13, 0.4 + 3.4 * len(parts)), layout="constrained")
    picture.suptitle("Scripted model, simulated time, assumed prices. Medians, with the range over the repeats.")
    for part, row in zip(parts, picture.subplots(len(parts), 3, squeeze=False), strict=True):
        for axes, (title, measures) in zip(row, (_DAY if part == "day" else _STRESS).items(), strict=True):
            (_arms if part == "day" else _rates)(axes, tables[part], measures)
            axes.set_title(title, loc="left")
            axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(file, dpi=110)


def _arms(axes: Axes, tables: list[Table], measures: list[str]) -> None:
    """Draw these measures for each arm. If two tables have a measure, the first has it in its own unit and is used."""
    rows = {str(row[0]): row for table in reversed(tables) for row in table.rows}
    series = {name.split()[-1]: rows[name][1:] for name in measures}
    _bars(axes, [arm.replace(" ", "\n") for arm in tables[0].columns[1:]], series)


def _rates(axes: Axes, tables: list[Table], measures: list[str]) -> None:
    table = tables[0]
    series = {name: [row[table.columns.index(name)] for row in table.rows] for name in measures}
    _bars(axes, [str(row[0]) for row in table.rows], series)
    axes.set_xlabel(table.columns[0])


def _bars(axes: Axes, groups: list[str], series: Mapping[str, Sequence[str | Figure]]) -> None:
    width = 0.8 / len(series)
    for index, (name, cells) in enumerate(series.items()):
        figures = [cell for cell in cells if isinstance(cell, Figure)]
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(groups))]
        spread = [[f.median - min(f.values) for f in figures], [max(f.values) - f.median for f in figures]]
        colour = _COLOURS[index - len(series)]
        bars = axes.bar(places, [f.median for f in figures], width, yerr=spread, label=name, color=colour)
        axes.bar_label(bars, [str(Figure([f.median])) for f in figures], padding=2, fontsize=9)
    axes.set_xticks(range(len(groups)), groups)
    axes.margins(y=0.25)
    if len(series) > 1:
        axes.legend(frameon=False, ncols=2, loc="upper left")
