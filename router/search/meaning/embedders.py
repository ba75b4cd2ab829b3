"""The two kinds of embedding model: one that runs in this process, and any that litellm can call."""

import asyncio
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.text import headline
from nightdesk.shared.model.provider import Bill, ModelError, Provider
from nightdesk.shared.settings.main import Model

if TYPE_CHECKING:
    from nightdesk.router.search.meaning.bert import Bert

log = logging.getLogger(__name__)

LOCAL = "local"
DEFAULT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FOLDER = "models"  # in the data folder
_DEFAULT_REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"  # so that every router makes the same vectors
_TIMEOUT_SECONDS = 30
_HARMLESS = "This is a check that you can be reached."


def of(model: Model, data: Path) -> "Local | Hosted":
    kind, _, source = model.name.partition("/")
    return Local(source or DEFAULT, data) if kind == LOCAL else Hosted(model)


class Local:
    """A model from the Hugging Face hub, or from a folder. It is downloaded and loaded when it is first needed."""

    def __init__(self, source: str, data: Path) -> None:
        self.name = f"{LOCAL}/{source}"
        self._source, self._data = source, data
        self._loading: Future[Bert] | None = None

    async def embed(self, texts: Sequence[str]) -> list[bytes | None]:
        if (loading := self._loading) is None:
            loading = self._loading = _in_background(self._load)
        try:
            bert = await asyncio.wrap_future(loading)
        except Exception as error:  # the hub's, the tokenizer's and the runtime's errors share no base class
            self._loading = None
            raise ModelError("unavailable", f"{self.name} could not be loaded: {headline(str(error), 300)}") from None
        return await asyncio.to_thread(lambda: [_packed(self.name, bert.embed(text)) for text in texts])

    def _load(self) -> "Bert":
        from nightdesk.router.search.meaning.bert import Bert

        folder = Path(self._source).expanduser()
        return Bert(folder.joinpath if folder.is_absolute() else self._download)

    def _download(self, file: str) -> Path:
        """Return a file of the model. The hub is asked only for one that is not here yet."""
        for switch in ("TELEMETRY", "PROGRESS_BARS"):
            os.environ.setdefault(f"HF_HUB_DISABLE_{switch}", "1")
        from huggingface_hub import hf_hub_download

        cache = None if os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE"} else self._data / FOLDER
        revision = _DEFAULT_REVISION if self._source == DEFAULT else None
        get = partial(hf_hub_download, self._source, file, revision=revision, cache_dir=cache)
        try:
            return Path(get(local_files_only=True))
        except FileNotFoundError:
            log.info("Downloading %s of %s", file, self._source)
            return Path(get())


class Hosted:
    def __init__(self, model: Model) -> None:
        # The same name may be another model at another address, or with other options, such as `dimensions`.
        settings = json.dumps([model.api_base, model.options], sort_keys=True, default=str)
        self.name = f"{model.name} {hashlib.sha256(settings.encode()).hexdigest()[:12]}"
        self._model = model.model_copy(update={"timeout_seconds": model.timeout_seconds or _TIMEOUT_SECONDS})
        self._provider: Provider | None = None

    async def provider(self) -> Provider:
        self._provider = self._provider or Provider(await asyncio.to_thread(load_litellm), self._model)
        return self._provider

    async def embed(self, texts: Sequence[str], bill: Bill | None = None) -> list[bytes | None]:
        """Return each text's vector, or None for a text that the provider refuses although it takes others."""
        provider, bill = await self.provider(), bill or Bill()

        async def ask(some: Sequence[str], *, probed: bool) -> list[bytes | None]:
            try:
                found = await provider.embed(some, bill)
                return await asyncio.to_thread(lambda: [_packed(provider.name, each) for each in found])
            except ModelError as error:
                if error.failure not in ("rejected", "too_long", "declined"):
                    raise
            if not probed:
                await provider.embed([_HARMLESS], bill)
            if not (half := len(some) // 2):  # halving also suits a provider that takes fewer texts at once
                return [None]
            return [*await ask(some[:half], probed=True), *await ask(some[half:], probed=True)]

        return await ask(texts, probed=False)


def _packed(model: str, numbers: object) -> bytes:
    from nightdesk.shared.model import nearest

    try:
        return nearest.pack(numbers)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        raise ModelError("unavailable", f"{model} answered with something that is not a vector") from None


def _in_background(load: Callable[[], "Bert"]) -> Future["Bert"]:
    """Load on a thread that the process does not wait for when it stops, since a download may take minutes."""
    future = Future["Bert"]()
    future.set_running_or_notify_cancel()  # so that no caller who gives up cancels it for the others

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="embedding-model", daemon=True).start()
    return future
