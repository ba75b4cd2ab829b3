"""Searching a real service, in a way that can't pass off a search by words as one by meaning."""

import os
from pathlib import Path
from typing import Any

import httpx

from nightdesk.bench import service
from nightdesk.shared.base.errors import UserError

_INDEXING_SECONDS = 1800


def settings(embedding: str | None) -> dict[str, object]:
    """Return a service's settings. Its model goes to the user's own cache, and not to each scratch folder."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    return {"sandbox__kind": "host"} | ({"models__embedding": embedding} if embedding else {})


def wait_for_index(running: service.Service, *, by_meaning: bool) -> None:
    def is_done() -> bool:
        found = running.http.get("/v1/search", params={"q": "ready"}).raise_for_status().json()
        if failed := [line for line in (running.data / "output").read_text().splitlines() if "words alone" in line]:
            raise UserError(f"The embedding model failed: {failed[0]}")
        return not found["indexing"] and found.get("by_meaning", False) == by_meaning

    service.until(is_done, "the search index", _INDEXING_SECONDS, pause=1)


def search(http: httpx.Client, query: str, by_meaning: bool, **more: str | int) -> list[dict[str, Any]]:
    found = http.get("/v1/search", params={"q": query, **more}).raise_for_status().json()
    if found["indexing"] or found.get("by_meaning", False) != by_meaning:
        raise UserError("A search was made without its whole index")
    return list(found["items"])
