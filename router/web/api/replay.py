"""`/v1/replay`: what a changed Router would have decided."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import DBAPIError

from nightdesk.router.decide.replay.report import Trial
from nightdesk.router.decide.replay.run import Replay, bears_on_router
from nightdesk.router.web.deps import Served, found
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline, json_line
from nightdesk.shared.db.schema import Approval
from nightdesk.shared.settings import roles

routes = APIRouter(tags=["replay"])

_LINES = "application/x-ndjson"


@routes.post("/replay", response_class=StreamingResponse, responses={200: {"content": {_LINES: {}}}})
async def replay(trial: Trial, service: Served) -> StreamingResponse:
    """Stream JSON lines: any number with `progress`, then one with `report` or `error`. Hanging up ends the replay."""
    if trial.model not in (None, *roles.choices(service.settings.models)) and not service.caller.is_operator:
        raise HTTPException(403, "Only the operator's token may try a model that is not in models.choices")
    if stray := next((path for path in trial.files if not bears_on_router(path)), None):
        known = "rules/*.toml, prompts/router.md and prompts/persona.md"
        raise HTTPException(422, f"{headline(clean(stray), 80)} has no bearing on the Router. These have: {known}")
    files = {path: text and clean(text) for path, text in trial.files.items()}
    if trial.proposal:
        approval = await service.store.read(found, Approval, trial.proposal)
        if approval.kind != "merge":
            raise HTTPException(409, f"{approval.ref} is not a proposal")
        files = approval.proposal.get("files", {}) | files  # a purge empties it
        if not (files or trial.model):
            raise HTTPException(409, f"{approval.ref} changes neither rules nor the Router's prompt")
    run = Replay(service.store, service.settings, trial.model_copy(update={"files": files}))
    return StreamingResponse(_lines(run), media_type=_LINES)


async def _lines(run: Replay) -> AsyncIterator[str]:
    try:
        async for progress in run.run():
            yield json_line({"progress": progress.model_dump()}) + "\n"
        yield json_line({"report": run.report.model_dump()}) + "\n"
    except UserError as error:
        yield json_line({"error": str(error)}) + "\n"
    except DBAPIError:
        yield json_line({"error": "The database failed; try again"}) + "\n"
