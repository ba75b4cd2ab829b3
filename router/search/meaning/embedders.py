"""The two kinds of embedding model: one that runs in this process, and any that litellm can call."""

import asyncio
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.text import headline
from nightdesk.shared.model.provider import Bill, ModelError, Provider
from nightdesk.shared.settings.main import Model

if TYPE_CHECKING:
    from nightdesk.router.search.meaning.bert import Bert

log = logging.getLogger(__name__)

LOCAL = "local"
DEFAULT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FILES = ("config.json", "1_Pooling/config.json", "tokenizer.json", "model.safetensors")  # as `Bert` takes them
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
        self.source, self._revision = source, _DEFAULT_REVISION if source == DEFAULT else None
        self._folder = Path(os.path.expanduser(source)) if source.startswith(("/", "~")) else None
        # The hub's client keeps its cache, its token and its logs there. A service may be shut out of its home folder.
        os.environ.setdefault("HF_HOME", str(data / "models"))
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

    def left_to_download(self) -> int:
        """Return the size in bytes of the files that are not here yet, which the hub is asked for."""
        if self._folder:
            return 0
        hub = _hub()
        missing = (
            hub.hf_hub_url(self.source, file, revision=self._revision) for file in FILES if not self._cached(file)
        )
        return sum(hub.get_hf_file_metadata(address).size or 1 for address in missing)

    def _load(self) -> "Bert":
        from nightdesk.router.search.meaning.bert import Bert

        if self._folder:
            return Bert(*(self._folder / file for file in FILES))
        return Bert(*(self._cached(file) or self._download(file) for file in FILES))

    def _cached(self, file: str) -> Path | None:
        found = _hub().try_to_load_from_cache(self.source, file, revision=self._revision)
        return Path(found) if isinstance(found, str) else None

    def _download(self, file: str) -> Path:
        log.info("Downloading %s of %s", file, self.source)
        return Path(_hub().hf_hub_download(self.source, file, revision=self._revision))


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


def _hub() -> Any:
    for switch in ("TELEMETRY", "PROGRESS_BARS"):
        os.environ.setdefault(f"HF_HUB_DISABLE_{switch}", "1")
    import huggingface_hub

    return huggingface_hub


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
