"""Runs a sentence-transformers BERT model in ONNX Runtime, straight from its published weights.

Every such model has those, and few have an ONNX file. The table of words, which is most of a multilingual model, stays
on disk, and the layers are rounded to a byte a weight. Importing this is slow, so only `local` does it, on first need.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nightdesk.shared.base.errors import UserError

Floats = NDArray[np.float32]

_TOKENS = 256
_LARGEST_WEIGHT = 63  # seven bits: with eight, sums overflow on processors that lack VNNI
_CONTRIB = "com.microsoft"
_TYPES = {"F32": "<f4", "F16": "<f2"}


class Bert:
    def __init__(self, config_file: Path, pooling_file: Path, tokenizer_file: Path, weights_file: Path) -> None:
        config, pooling = (json.loads(file.read_bytes()) for file in (config_file, pooling_file))
        self._first_token = bool(pooling.get("pooling_mode_cls_token"))
        pooled = self._first_token or pooling.get("pooling_mode_mean_tokens")
        shape = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")
        if shape != ("bert", "gelu", "absolute") or not pooled:
            raise UserError("it is not a plain BERT model with mean or first-token pooling")
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(min(_TOKENS, config["max_position_embeddings"]))
        weights = _mapped(weights_file)
        self._words = weights["embeddings.word_embeddings.weight"]
        self._places = weights["embeddings.position_embeddings.weight"].astype(np.float32)
        self._places += weights["embeddings.token_type_embeddings.weight"][0]
        # Mapped a second time, so that the layers' pages are let go once they are rounded.
        self._session = _session(_Graph(_mapped(weights_file), config).model())

    def embed(self, text: str) -> Floats:
        """Return the text's vector. Texts go one by one: in a batch, each would change how the others are rounded."""
        ids = self._tokenizer.encode(text).ids
        (states,) = self._session.run(None, {"in": (self._words[ids] + self._places[: len(ids)])[None]})[0]
        vector: Floats = states[0] if self._first_token else states.mean(axis=0)
        return vector


def _mapped(file: Path) -> dict[str, Floats]:
    """Map a safetensors file: the length of a JSON header, that header, and the arrays. Only what is used is read."""
    data = np.memmap(file, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    listed = json.loads(data[8:start].tobytes())
    return {
        name.removeprefix("bert."): data[start:][slice(*one["data_offsets"])].view(kind).reshape(one["shape"])
        for name, one in listed.items()
        if (kind := _TYPES.get(one.get("dtype")))
    }


def _session(model: onnx.ModelProto) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the other processors are for the service
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class _Graph:
    """BERT's layers as ONNX nodes. Each method adds some, and returns the name of their output."""

    def __init__(self, weights: Mapping[str, Floats], config: Mapping[str, Any]) -> None:
        self._weights, self._config = weights, config
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def model(self) -> onnx.ModelProto:
        states = self._normalised("in", "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            states = self._layer(states, f"encoder.layer.{number}")
        shape: list[int | str] = [1, "tokens", self._config["hidden_size"]]
        first, last = (onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, shape) for end in ("in", states))
        graph = onnx.helper.make_graph(self._nodes, "bert", [first], [last], self._constants)
        versions = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid(_CONTRIB, 1)]
        return onnx.helper.make_model(graph, opset_imports=versions, ir_version=8)

    def _layer(self, states: str, name: str) -> str:
        parts = [self._dense(states, f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        mixed = self._node("MultiHeadAttention", *parts, domain=_CONTRIB, num_heads=self._config["num_attention_heads"])
        states = self._added(states, mixed, f"{name}.attention.output")
        wide = self._node("Gelu", self._dense(states, f"{name}.intermediate.dense"), domain=_CONTRIB)
        return self._added(states, wide, f"{name}.output")

    def _added(self, states: str, change: str, name: str) -> str:
        return self._normalised(self._node("Add", states, self._dense(change, f"{name}.dense")), name)

    def _normalised(self, states: str, name: str) -> str:
        scale, bias = (self._floats(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return self._node("LayerNormalization", states, scale, bias, epsilon=self._config["layer_norm_eps"])

    def _dense(self, states: str, name: str) -> str:
        matrix = self._weights[f"{name}.weight"].astype(np.float32).T
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / _LARGEST_WEIGHT
        rounded = self._constant(np.round(matrix / scales).astype(np.int8)), self._constant(scales)
        return self._node("DynamicQuantizeMatMul", states, *rounded, "", self._floats(f"{name}.bias"), domain=_CONTRIB)

    def _floats(self, name: str) -> str:
        return self._constant(self._weights[name].astype(np.float32))

    def _constant(self, array: NDArray[Any]) -> str:
        self._constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(onnx.helper.make_node(kind, inputs, [f"node{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])
