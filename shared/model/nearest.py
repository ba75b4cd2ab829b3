"""Vectors as plain arrays, and an index in memory that shortlists the nearest. Import it only once it is needed.

A vector is stored as a byte for each number. The index keeps only one bit for each, up to 384, and counts the bits that
differ from the query's. That needs no training and no database extension. The caller then scores the shortlist exactly.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST = 2_000_000  # vectors in an index, at 68 bytes each. Beyond that it keeps the newest
SHORTLIST = 500
_LOOKED_AT = 10 * SHORTLIST  # of which repeats are then left out
_BITS = 384
_CHUNK = 50_000  # vectors
_PRIOR = 10  # the centre of so few vectors is only half believed

Floats = NDArray[np.float32]
Row = tuple[int, str, str, str, bytes]  # a vector's id, its passage's space, place and shape, and its numbers


def pack(numbers: Sequence[float] | Floats) -> bytes:
    """Return a vector as it is stored. Raise ValueError if it is no list of finite numbers, or has no direction."""
    vector = np.asarray(numbers, np.float32)
    if vector.ndim != 1 or not np.isfinite(vector).all() or not vector.any():
        raise ValueError("this is not a vector")
    return bytes(np.round(vector * (127 / np.abs(vector).max())).astype(np.int8).tobytes())


def unpack(vectors: Sequence[bytes]) -> Floats:
    """Return stored vectors as the rows of a matrix, each of length one."""
    return _unit(np.frombuffer(b"".join(vectors), np.int8).reshape(len(vectors), -1).astype(np.float32))


def centre_of(vectors: Sequence[bytes]) -> Floats:
    """Return what the vectors have in common. With that taken away, unrelated texts score near 0 in any model."""
    centre: Floats = unpack(vectors).sum(axis=0) / (len(vectors) + _PRIOR)
    return centre


def closeness(queries: Sequence[bytes], vectors: Sequence[bytes], centre: Floats) -> list[list[float]]:
    """Return each query's cosine with each vector, as seen from the centre."""
    found: list[list[float]] = np.einsum(
        "qn,vn->qv", _unit(unpack(queries) - centre), _unit(unpack(vectors) - centre)
    ).tolist()
    return found


def _unit(rows: Floats) -> Floats:
    lengths: Floats = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
    return rows / lengths


@dataclass(frozen=True)
class _Chunk:
    ids: NDArray[np.int64]
    tags: NDArray[np.uint32]  # three rows: the space's number, and hashes of the place and the shape
    bits: NDArray[np.uint64]  # a row for each 64 of them


class Index:
    """One thread at a time may add to this, while any number search it."""

    def __init__(self, first: Sequence[Row]) -> None:
        self.centre = centre_of([row[4] for row in first])
        self.sample = len(first)  # how many vectors the centre is of
        self._spaces: dict[str, int] = {}
        self._chunks: list[_Chunk] = []
        self.add(first)

    @property
    def last(self) -> int:
        return int(self._chunks[-1].ids[-1])

    def add(self, rows: Sequence[Row]) -> None:
        """Add vectors that are newer than all those that it has."""
        ids, spaces, places, shapes, vectors = zip(*rows, strict=True)
        numbers = [self._spaces.setdefault(space, len(self._spaces)) for space in spaces]
        tags = np.array([numbers, list(map(_hash, places)), list(map(_hash, shapes))], np.uint32)
        new, kept = _Chunk(np.array(ids, np.int64), tags, self._bits(vectors)), self._chunks
        if kept and len(kept[-1].ids) < _CHUNK:
            *kept, last = kept
            new = _Chunk(np.hstack([last.ids, new.ids]), np.hstack([last.tags, tags]), np.hstack([last.bits, new.bits]))
        self._chunks = [*kept, new][-(MOST // _CHUNK) :]

    def shortlist(self, query: bytes, sees: Callable[[str], bool], place: str | None = None) -> list[int]:
        """Return the ids of the likeliest vectors. Of those with one shape, it gives only the first and the last."""
        chunks, bits = self._chunks, self._bits([query])  # before the spaces, so that those cover them
        seen = np.array(list(map(sees, list(self._spaces))))
        found: list[tuple[NDArray[Any], ...]] = []
        worst = _BITS
        for chunk in reversed(chunks):
            distances = np.bitwise_count(chunk.bits ^ bits).sum(axis=0, dtype=np.uint16)
            (at,) = np.nonzero(distances <= worst)
            at = at[seen[chunk.tags[0, at]] & (place is None or chunk.tags[1, at] == _hash(place))]
            found.append((distances[at], chunk.ids[at], chunk.tags[2, at]))
            if sum(len(each[0]) for each in found) > 2 * _LOOKED_AT:
                found = [_nearest(found)]
                worst = int(found[0][0][-1]) - 1
        _, ids, shapes = _nearest(found)
        _, nearest, groups = np.unique(shapes, return_index=True, return_inverse=True)
        first, last = ids[nearest], ids[nearest]
        np.minimum.at(first, groups, ids)
        np.maximum.at(last, groups, ids)
        best = np.argsort(nearest)[:SHORTLIST]
        return sorted({*first[best].tolist(), *last[best].tolist()})

    def _bits(self, vectors: Sequence[bytes]) -> NDArray[np.uint64]:
        """Return the vectors' signs. A long vector is first folded, which roughly keeps its angles to others."""
        rows = np.pad(unpack(vectors) - self.centre, ((0, 0), (0, -len(self.centre) % _BITS)))
        signs = rows.reshape(len(rows), -1, _BITS).sum(axis=1) > 0
        return np.ascontiguousarray(np.packbits(signs, axis=1).view(np.uint64).T)


def _nearest(found: Sequence[tuple[NDArray[Any], ...]]) -> tuple[NDArray[Any], ...]:
    """Join columns of which the first holds distances, and return the nearest rows, in order."""
    columns = [np.concatenate(column) for column in zip(*found, strict=True)]
    order = np.argsort(columns[0], kind="stable")[:_LOOKED_AT]
    return tuple(column[order] for column in columns)


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
