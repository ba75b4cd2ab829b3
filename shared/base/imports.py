"""Makes large imports cheaper."""

import gc
import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_YOUNG_OBJECTS = 20_000  # one transaction makes thousands, so the usual 700 would collect in the midst of each


@contextmanager
def uncollected() -> Iterator[None]:
    """Keep the garbage collector from searching what the block imports, since modules last as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()


def load_litellm() -> ModuleType:
    """Import litellm, which takes seconds, without letting it fetch its tables or read a stray `.env`."""
    os.environ["LITELLM_MODE"] = "PRODUCTION"
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"):
        os.environ[f"LITELLM_LOCAL_{table}"] = "True"
    # Slots limit the calls. By its own limits, all but 500 would wait unseen, and use up their time.
    for limit in ("LIMIT", "LIMIT_PER_HOST"):
        os.environ.setdefault(f"AIOHTTP_CONNECTOR_{limit}", "100000")
    warnings.filterwarnings("ignore", ".* `ReadOnly` qualifier")  # pydantic, about litellm's own types
    with uncollected():
        litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").setLevel(logging.ERROR)
    module: ModuleType = litellm
    return module
