"""Answers a request that does not fit its route, in words for a person: a form shows them as they are."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from nightdesk.router.machines import pairing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import describe_invalid
from nightdesk.shared.base.text import clean
from nightdesk.shared.settings.main import PERSON

# What each pattern of a route asks for. A test fails if one is missing.
FORMS = {
    spaces.PATTERN: "team, private:NAME or public:NAME, with no blanks",
    r"^(team|private:[^\s\x00]{1,200})$": "team or private:NAME, with no blanks",
    r"^private:[^\s\x00]{1,200}$": "private:NAME, with no blanks",
    r"^[^\s\x00]{1,200}$": "a name of up to 200 characters, with no blanks",
    PERSON: "up to 64 ASCII letters, digits and . _ @ -, starting with a letter or digit, as in member-1",
    pairing.NAME: "up to 64 ASCII letters, digits and . _ -, starting with a letter or digit, as in laptop-1",
    r"^[A-Z][A-Z0-9_]{0,63}$": "up to 64 capital letters, digits and _, starting with a letter, as in NPM_TOKEN",
    "^[0-9a-f]{40,64}$": "the `state` that came with a diff",
    "^[!-~]+$": "printable ASCII, without spaces",
}


async def answer(request: Request, error: RequestValidationError) -> JSONResponse:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return JSONResponse({"detail": f"The body is not valid JSON: {first['ctx']['error']}"}, 400)
    if isinstance(error.body, bytes) and error.body:
        return JSONResponse({"detail": "The body must be JSON, sent with Content-Type: application/json"}, 415)
    if (first["type"], first["loc"]) == ("missing", ("body",)):  # as from a form whose fields are all empty
        return JSONResponse({"detail": "Nothing was filled in, so the request has no body"}, 422)
    return JSONResponse({"detail": clean(describe_invalid(map(_worded, error.errors()), "no such field"))}, 422)


def _worded(error: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the error with the field named as the caller knows it, and a pattern put in words."""
    named = {**error, "loc": error["loc"][1:] or error["loc"]}
    form = FORMS.get(error.get("ctx", {}).get("pattern"))
    return named | {"type": "form", "msg": f"must be {form}"} if form else named
