"""A stand-in for OpenAI's `/v1/embeddings`, which refuses what OpenAI's client library says that it does.

A text's vector is the sum of one for each of its words, and the words of a line in `SYNONYMS` share theirs.
"""

import base64
import json
import re
import zlib

import numpy as np

from nightdesk.bench.wire import Response, Server, error

KEY = "embedding-key-for-tests"
SMALL, LARGE = "text-embedding-3-small", "text-embedding-3-large"
SYNONYMS = [
    "postponed delayed later verschoben",
    "release ship launch",
    "kiln oven furnace",
    "cat kitten",
    "password passphrase",
]
_MEANINGS = {word: line.split()[0] for line in SYNONYMS for word in line.split()}


class EmbeddingServer(Server):
    def __init__(self):
        super().__init__(self._respond, "/v1/embeddings")
        self.sizes = {SMALL: 1536, LARGE: 3072}
        self.texts, self.tokens = [], 0  # of the requests that it answered
        self.before = lambda texts: None  # may block, or return a refusal

    def model(self, name=SMALL, **more):
        return {"name": f"openai/{name}", "api_base": f"{self.url}/v1", "api_key": KEY, **more}

    def _respond(self, authorization, raw):
        body = json.loads(raw)
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        counts = [len(text.encode()) // 4 + 1 for text in texts]
        if authorization != f"Bearer {KEY}":
            return error(401, "Incorrect API key provided.", code="invalid_api_key")
        if body["model"] not in self.sizes:
            return error(404, f"The model {body['model']} does not exist.", code="model_not_found")
        if unknown := body.keys() - {"model", "input", "dimensions", "encoding_format", "user"}:
            return error(400, f"Unknown parameters: {sorted(unknown)}")
        if body.get("encoding_format", "float") not in ("float", "base64"):
            return error(400, "Invalid encoding_format.")
        if not (0 < len(texts) <= 2048 and all(texts)) or max(counts) > 8192 or sum(counts) > 300_000:
            return error(400, "Invalid input.")
        if refusal := self.before(texts):
            return refusal
        self.texts += texts
        self.tokens += sum(counts)
        data = [
            {"object": "embedding", "index": at, "embedding": self._of(text, body)} for at, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
        return Response(200, {"object": "list", "model": body["model"], "data": data, "usage": usage})

    def _of(self, text, body):
        words = [_MEANINGS.get(word, word) for word in re.findall(r"\w{3,}", text.lower().rpartition(": ")[2])]
        seeds = [zlib.crc32(f"{body['model']} {word}".encode()) for word in words or [text]]
        size = body.get("dimensions") or self.sizes[body["model"]]
        vector = sum(np.random.default_rng(seed).normal(size=size) for seed in seeds)
        vector = (vector / np.linalg.norm(vector)).astype("<f4")
        return (
            base64.b64encode(vector.tobytes()).decode() if body.get("encoding_format") == "base64" else vector.tolist()
        )
