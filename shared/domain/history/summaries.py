"""Stored summaries, and what new ones are made from."""

from collections.abc import Sequence

from sqlalchemy import select

from nightdesk.shared.base.text import OVERVIEW, clip, headline, json_lines
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Step, Summary
from nightdesk.shared.domain.history.steps import text_of
from nightdesk.shared.model.tiers import FAN, Block, Line

_EXCERPT_CHARS = 140
_OVERVIEW = tuple(f'{{"kind": "{kind}", ' for kind in OVERVIEW)


def omitted(tx: Tx, owner: Owner, start: int) -> int:
    """Return how many shown steps come before the one with this id."""
    later = select(Step.position).where(Step.owner_id == owner.id, Step.id >= start, Step.position.is_not(None))
    position = tx.scalar(later.order_by(Step.id).limit(1))
    return owner.shown_steps if position is None else position


def known(tx: Tx, owner: Owner, blocks: Sequence[Block]) -> dict[Block, str]:
    among = Summary.size.in_({block.size for block in blocks}), Summary.start.in_({block.start for block in blocks})
    found = tx.scalars(select(Summary).where(Summary.owner_id == owner.id, *among))
    return {block: row.text for row in found if (block := Block(row.start, row.size)) in blocks}


def next_to_make(tx: Tx, owner: Owner, blocks: Sequence[Block], most: int) -> list[Block]:
    """Return the blocks that lack a summary, newest first. One of over a hundred steps needs its parts first."""
    have, wanted = known(tx, owner, blocks), list[Block]()
    for block in reversed(blocks):
        if block.size >= FAN and block not in have and len(wanted) < most:
            parts = next_to_make(tx, owner, block.parts, most - len(wanted)) if block.size > FAN**2 else []
            wanted += parts or [block]
    return wanted


def material(tx: Tx, owner: Owner, block: Block, chars: int) -> str:
    """Return the text to summarize: the summaries of the block's parts if there are all ten, or else its steps."""
    if block.size > FAN and len(known(tx, owner, block.parts)) == FAN:
        parts = lines(tx, owner, block.parts)
        return json_lines({"steps": f"{p.first}-{p.last}", "summary": clip(p.text, chars // FAN)} for p in parts)
    query = select(Step).where(Step.owner_id == owner.id, Step.position >= block.start, Step.position < block.end)
    steps = tx.scalars(query.order_by(Step.position)).all()
    texts = {step: _what_happened(step) for step in steps}
    share = _fair_share([len(text) for text in texts.values()], chars)
    return json_lines({"step": step.ref, "type": step.type, "text": clip(text, share)} for step, text in texts.items())


def _what_happened(step: Step) -> str:
    """Return the step's text without the Router's overview, which is most of its history and is soon out of date."""
    if step.type != "events":
        return text_of(step)
    return "\n".join(line for line in step.content.split("\n") if not line.startswith(_OVERVIEW))


def save(tx: Tx, owner: Owner, block: Block, text: str) -> None:
    if not known(tx, owner, [block]):  # two of a Router's calls may rebuild its context at once
        tx.add(Summary(owner_id=owner.id, space=owner.space, size=block.size, start=block.start, text=text))


def lines(tx: Tx, owner: Owner, blocks: Sequence[Block]) -> list[Line]:
    """Return a line for each block. One with no summary gets excerpts: of each step if short, else of its two ends."""
    have = known(tx, owner, blocks)
    shown = {b: range(b.start, b.end) if b.size <= FAN and b not in have else (b.start, b.end - 1) for b in blocks}
    positions = {position for each in shown.values() for position in each}
    query = select(Step).where(Step.owner_id == owner.id, Step.position.in_(positions))
    steps = {step.position: step for step in tx.scalars(query)}

    def excerpts(block: Block) -> str:
        return "Excerpts: " + " | ".join(headline(text_of(steps[at])[:1000], _EXCERPT_CHARS) for at in shown[block])

    return [Line(steps[b.start].ref, steps[b.end - 1].ref, b.size, have.get(b) or excerpts(b)) for b in blocks]


def _fair_share(lengths: list[int], chars: int) -> int:
    """Return the length to which texts must be cut to fit `chars`, if short ones leave their room to the long."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := chars // (len(lengths) - index)):
            return max(share, 40)
        chars -= length
    return max(lengths)
