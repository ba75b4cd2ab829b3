"""Peers: the agents that may give us tasks, and the tokens by which they are known."""

import secrets

from nightdesk.router.access.tokens import digest
from nightdesk.router.peers import tasks
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Peer
from nightdesk.shared.domain.history import audit

DAILY_USD = 2.0
DAILY_TOKENS = 5_000_000


def add(tx: Tx, name: str, daily_usd: float | None, daily_tokens: int | None) -> str:
    """Return a new token, which replaces any that the peer had. A cap that is not given stays as it was."""
    peer = tx.get(Peer, name) or Peer(name=name, daily_usd=DAILY_USD, daily_tokens=DAILY_TOKENS)
    token = f"nd_{secrets.token_urlsafe(32)}"
    peer.token_hash, peer.suspended = digest(token), False
    peer.daily_usd = peer.daily_usd if daily_usd is None else daily_usd
    peer.daily_tokens = peer.daily_tokens if daily_tokens is None else daily_tokens
    audit.record(tx, "peer-added", name, daily_usd=peer.daily_usd, daily_tokens=peer.daily_tokens)
    tx.add(peer)
    return token


def remove(tx: Tx, peer: Peer, by: str) -> None:
    audit.record(tx, "peer-removed", peer.name)
    for task in tasks.still_open(tx, peer.name):
        tasks.cancel(tx, task, by)
    tx.delete(peer)


def identify(tx: Tx, token: str) -> str | None:
    peer = tx.first(Peer, token_hash=digest(token), suspended=False)
    return peer.name if peer else None
