"""How long it takes to build a request as a trajectory grows, on a real SQLite store and with no model."""

import json
import random
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

from nightdesk.bench import filling
from nightdesk.bench.results import Run, Table, compared, side_by_side
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Step
from nightdesk.shared.domain.history import steps, summaries
from nightdesk.shared.model import context, tiers
from nightdesk.shared.model.context import Projection, Window

SIZES = (1000, 10_000, 100_000)
BUDGET = 32_000
_KEPT = 400  # steps since the last rebuild: enough to need the next
_TARGET = 1.5


def measure(run: Run) -> list[Table]:
    sizes, notes = [run.scaled(size, least=SIZES[0]) for size in SIZES], []
    arms: dict[str, partial[Projection]] = {}
    with ExitStack() as stores:
        for index, size in enumerate(sizes):
            run.progress(f"Storing {size:,} steps")
            tx = stores.enter_context(filling.opened(run.folder / f"steps-{index}.db"))
            owner = filling.add_trajectory(tx, "s1", size + 1, random.Random(size))
            due = _record(tx, owner, Window(start=size + 2 - _KEPT, omits=True))
            rebuilt = _build(tx, due)
            notes.append(f"{size:,} steps: {_check(rebuilt, size + 1)}")
            arms[f"rebuild {index}"] = partial(_build, tx, due)
            arms[f"next {index}"] = partial(_build, tx, _record(tx, owner, rebuilt.rebuilt or Window()))
        run.progress("Building requests")
        times = side_by_side(run, arms)
    rows = [
        compared(f"{what}, {sizes[index]:,} steps", times[f"{arm} 0"], times[f"{arm} {index}"], _TARGET)
        for arm, what in (("next", "The next request"), ("rebuild", "A rebuild"))
        for index in (1, 2)
    ]
    columns = ["", f"{sizes[0]:,} steps", "Longer", "Ratio", "Target"]
    return [Table(f"Building a request of at most {BUDGET:,} tokens", columns, rows, "\n".join(notes))]


def _record(tx: Tx, owner: Owner, window: Window) -> int:
    return steps.append(tx, owner, "rebuild", steps.SERVICE, "", **asdict(window)).id


def _build(tx: Tx, rebuild_id: int) -> Projection:
    """Build a request as a turn does, from rows read afresh. A missing summary is made up, which happens once."""
    tx.flush()
    tx.expunge_all()
    owner = tx.get_one(Owner, "s1")
    owner.rebuild_id = rebuild_id
    history = steps.history(tx, owner)
    projection = context.project(history, "", context.Reader("m"), BUDGET)
    if not (window := projection.rebuilt):
        return projection
    room = context.summary_room(projection, BUDGET)
    blocks = tiers.cover(summaries.omitted(tx, owner, window.start), room)
    while wanted := summaries.next_to_make(tx, owner, blocks, 1000):
        for block in wanted:
            summaries.save(tx, owner, block, filling.words(random.Random(block.start), 120))
    lines = tiers.render(summaries.lines(tx, owner, blocks), room)
    return context.rebuilt(history, "", context.Reader("m"), replace(window, summaries=lines))


def _check(projection: Projection, count: int) -> str:
    lines = [json.loads(line) for line in projection.messages[0]["content"].split("\n")[1:]]
    covered = sum(line["count"] for line in lines) + len(projection.messages) - 1
    if covered != count or projection.tokens > BUDGET or not lines[0]["steps"].startswith(f"{Step.ref_of(1)}-"):
        raise UserError(f"A request of {projection.tokens:,} tokens covered {covered:,} of {count:,} steps")
    return f"{projection.tokens:,} tokens cover all, in {len(lines)} summaries"
