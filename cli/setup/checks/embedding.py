"""The check of the embedding model: it must put a sentence nearer to its paraphrase than to another."""

import os
from pathlib import Path

from nightdesk.cli.setup.checks.checking import Check, FaultError, check
from nightdesk.cli.setup.checks.models import UNPRICED
from nightdesk.daemon.system import in_thread
from nightdesk.router.search.meaning import embedders
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings

_TEXTS = ("The release is postponed.", "We will ship later than planned.", "My cat likes fish.")
_REMEDY = "Check models.embedding, and its key and address. Until it works, searches use words alone."


def checks(settings: Settings, data: Path) -> list[Check]:
    try:
        model = roles.embedding(settings.models, os.environ)
    except UserError:  # the check of the other models tells of that
        return []
    return [_embedding(embedders.of(model, data), model.name)] if model else []


@check("embedding", _REMEDY)
async def _embedding(embedder: embedders.Local | embedders.Hosted, name: str) -> str:
    from nightdesk.shared.model import nearest

    if isinstance(embedder, embedders.Local) and (size := await in_thread(embedder.left_to_download)):
        return (
            f"The hub has {embedder.source}. The service downloads it ({size / 10**6:,.0f} MB) when it first needs it."
        )
    try:
        found = [vector for vector in await embedder.embed(_TEXTS) if vector]
    except ModelError as error:
        raise FaultError(str(error)) from None
    if len(found) < len(_TEXTS):
        raise FaultError(f"{name} refused a harmless text.")
    first, alike, other = nearest.unpack(found)
    if first @ alike <= first @ other:
        raise FaultError(f"{name} does not tell a paraphrase from an unrelated sentence.", "Choose another model.")
    unpriced = isinstance(embedder, embedders.Hosted) and not (await embedder.provider()).prices[0]
    return f"{name} tells like from unlike, in {len(first):,} dimensions. {UNPRICED * unpriced}"
