"""How a search slows down as the store fills, and what the shortlist of vectors loses against looking at them all.

Steps are made of sentences from the comments of Python's own library, so their words are as uneven as real ones. The
service embeds the small store itself. The large one is a copy with more steps, whose vectors are synthetic.
"""

import hashlib
import random
import re
import sqlite3
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from nightdesk.bench import filling, service
from nightdesk.bench.memory import searches, to_postgresql
from nightdesk.bench.results import Figure, Row, Run, Table, compared, side_by_side
from nightdesk.shared.base import terms
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Owner
from nightdesk.shared.model import nearest

SMALL, LARGE = 10_000, 1_000_000
_TARGET = 3
_SESSIONS = 1000
_AT_ONCE = 10_000
_QUERIES = 100  # vectors that are kept out of the index, to look for
_NEAREST = 10
_FILE = "nightdesk.db"
_SENTENCE = re.compile(r"^[ #]*([A-Za-z][a-z,.']*(?: [A-Za-z,.']+){7,})$", re.MULTILINE)


def measure(run: Run, embedding: str, postgresql: Sequence[str] = ()) -> list[Table]:
    """`postgresql` is the addresses of two empty databases, in which the same searches are then timed too."""
    sizes = run.scaled(SMALL, least=3 * _QUERIES), run.scaled(LARGE, least=6 * _QUERIES)
    folders, sentences, chance = (run.folder / "small", run.folder / "large"), _sentences(), random.Random(1)
    settings = searches.settings(embedding)
    for folder in folders:
        folder.mkdir()
    with filling.opened(folders[0] / _FILE) as tx:
        tx.add_all(Owner(id=f"s{number}", queue="worker", space="team") for number in range(_SESSIONS))
    with closing(sqlite3.connect(folders[0] / _FILE)) as store:
        _add_steps(store, range(1, sizes[0] + 1), sentences, chance)
        store.commit()
        run.progress(f"Embedding {sizes[0]:,} steps")
        with service.running(folders[0], settings) as small:
            searches.wait_for_index(small, by_meaning=True)
        with closing(sqlite3.connect(folders[1] / _FILE)) as copy:
            store.backup(copy)
            _grow(run, copy, sizes, sentences, chance)
    stores = {"SQLite": [settings, settings]}
    if postgresql:
        run.progress("Copying to PostgreSQL")
        for folder, address in zip(folders, postgresql, strict=True):
            to_postgresql.copy(folder / _FILE, address)
        stores["PostgreSQL"] = [settings | {"database_url": address} for address in postgresql]
    columns = ["Query", *(f"{size:,} steps" for size in sizes), "Ratio", "Target"]
    note, tables = f"The vectors of all but the first {sizes[0]:,} steps are synthetic.", []
    for name, own in stores.items():
        run.progress(f"Searching on {name}")
        with service.running(folders[0], own[0]) as small, service.running(folders[1], own[1]) as large:
            rows = [
                *_times(run, small, large, sentences),
                compared("The router's memory", _mb(small), _mb(large), None),
            ]
        tables.append(Table(f"A search by words and meaning on {name}, with {embedding}", columns, rows, note))
    run.progress("Comparing the shortlist with exact search")
    kept = [_kept(folder / _FILE, kind) for folder, kind in zip(folders, ("real", "mostly synthetic"), strict=True)]
    return [*tables, Table(f"The {_NEAREST} nearest vectors that the shortlist holds", ["Vectors", "Share"], kept)]


def _mb(running: service.Service) -> Figure:
    return Figure([psutil.Process(running.pids[0]).memory_info().rss / 2**20], "MB")


def _sentences() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = (file for pattern in ("*.py", "*/*.py") for file in library.glob(pattern))
    own = (file for file in files if file.parent.name not in ("site-packages", "test"))
    if len(found := {line for file in own for line in _SENTENCE.findall(file.read_text("utf-8", "replace"))}) < 1000:
        raise UserError(f"The benchmark takes its sentences from Python's source, and {library} has too little")
    return sorted(found)


def _add_steps(store: sqlite3.Connection, ids: range, sentences: Sequence[str], chance: random.Random) -> list[Any]:
    rows = [(number, f"s{number % _SESSIONS}", " ".join(chance.sample(sentences, 2))) for number in ids]
    columns = "id, owner_id, content, space, type, source, data, created_at"
    store.executemany(f"INSERT INTO steps ({columns}) VALUES (?1, ?2, ?3, 'team', 'result', 'bash', '{{}}', ?1)", rows)
    return rows


def _grow(
    run: Run, store: sqlite3.Connection, sizes: Sequence[int], sentences: Sequence[str], chance: random.Random
) -> None:
    """Add steps as if they had been indexed. Each one's vector is a blend of two real ones, with some noise."""
    real = nearest.unpack([row[0] for row in store.execute("SELECT numbers FROM vectors")])
    centre, draw = real.mean(axis=0), np.random.default_rng(1)
    store.execute("PRAGMA journal_mode=OFF")
    store.execute("PRAGMA cache_size=-200000")
    for start in range(sizes[0] + 1, sizes[1] + 1, _AT_ONCE):
        run.progress(f"Storing step {start:,}")
        steps = _add_steps(store, range(start, min(start + _AT_ONCE, sizes[1] + 1)), sentences, chance)
        found = [" ".join(dict.fromkeys(terms.of_text(text))) for _, _, text in steps]
        shapes = [hashlib.sha256(each.encode()).hexdigest()[:16] for each in found]
        blends = (real[draw.integers(len(real), size=(2, len(steps)))] - centre).sum(axis=0)
        blends = centre + 0.65 * blends + draw.normal(0, 0.4 * real.std(axis=0), blends.shape)
        store.executemany(
            'INSERT INTO passages (id, place, text, shape, origin, kind, "by", space, created_at) '
            "VALUES (?1, ?2, ?3, ?4, 'st' || ?1, 'result', 'bash', 'team', ?1)",
            [(*step, shape) for step, shape in zip(steps, shapes, strict=True)],
        )
        ids = [step[0] for step in steps]
        store.executemany("INSERT INTO passage_terms (rowid, terms) VALUES (?, ?)", zip(ids, found, strict=True))
        store.executemany(
            "INSERT INTO vectors (passage, likeness, numbers, embedder, space) VALUES (?, ?, ?, 1, 'team')",
            zip(ids, shapes, map(nearest.pack, blends), strict=True),
        )
    store.execute("UPDATE index_marks SET last = ? WHERE name = 'steps'", [sizes[1]])
    store.execute("UPDATE embedders SET newer = ?", [sizes[1]])
    store.commit()


def _times(run: Run, small: service.Service, large: service.Service, sentences: Sequence[str]) -> list[Row]:
    """Time each kind of query. Both services get the same ones, and none twice, so that no cache answers."""

    def queries(count: int) -> Iterator[str]:
        chance = random.Random(count)
        for sentence in chance.sample(sentences, len(sentences)):
            yield " ".join(sorted(sentence.split(), key=len)[-count:]) if count else sentence

    def arm(running: service.Service, count: int) -> Callable[[], object]:
        searches.wait_for_index(running, by_meaning=True)
        return partial(lambda own: searches.search(running.http, next(own), True), iter(dict.fromkeys(queries(count))))

    rows = []
    for name, count in (("One word", 1), ("Three words", 3), ("A sentence", 0)):
        times = side_by_side(run, {"small": arm(small, count), "large": arm(large, count)})
        rows.append(compared(name, times["small"], times["large"], _TARGET))
    return rows


def _kept(file: Path, kind: str) -> Row:
    """Look for some real vectors among the others, with the index and by exact cosines, and compare."""
    query = "SELECT v.id, p.space, p.place, p.shape, v.numbers FROM vectors v JOIN passages p ON p.id = v.passage"
    with closing(sqlite3.connect(file)) as store:
        rows = store.execute(f"{query} ORDER BY v.id")
        asked, index, count = [row[4] for row in rows.fetchmany(_QUERIES)], None, 0
        scores, ids = np.zeros((_QUERIES, 0)), np.zeros((_QUERIES, 0), int)
        while some := rows.fetchmany(2000):
            if index:
                index.add(some)
            index, count = index or nearest.Index(some), count + len(some)
            scores = np.hstack([scores, nearest.closeness(asked, [row[4] for row in some], index.centre)])
            ids = np.hstack([ids, np.tile([row[0] for row in some], (_QUERIES, 1))])
            best = np.argpartition(-scores, _NEAREST)[:, :_NEAREST]
            scores, ids = (np.take_along_axis(each, best, 1) for each in (scores, ids))
    lists = [index.shortlist(vector, lambda space: True) if index else [] for vector in asked]
    found = sum(len({*shortlist} & {*exact}) for shortlist, exact in zip(lists, ids.tolist(), strict=True))
    return [f"{count:,}, {kind}", Figure([100 * found / ids.size], "%")]
