"""Spaces are audiences: `team`, `private:<id>` and `public:<id>`."""

from collections.abc import Iterable
from dataclasses import dataclass

TEAM = "team"
THINKERS = "thinkers"  # holds the sessions that carry thinkers' sandboxes, where no turn or person finds them
A2A = "a2a"  # the source of peers' tasks
PATTERN = r"^(team|(private|public):[^\s]{1,200})$"


def is_public(space: str) -> bool:
    return space.startswith("public:")


def person_of(space: str) -> str | None:
    """Return the name after `private:`, or None. In a person's direct messages, that is the person's name."""
    return space.removeprefix("private:") if space.startswith("private:") else None


def is_among(space: str, listed: Iterable[str]) -> bool:
    """Return whether a setting lists the space, by name or as `private:*` or `public:*`."""
    return not {space, f"{space.partition(':')[0]}:*"}.isdisjoint(listed)


def is_wider(space: str, *, than: str) -> bool:
    return not is_public(than) and (is_public(space) or (space == TEAM != than))


@dataclass(frozen=True)
class Audience:
    """The spaces that a reader may see."""

    spaces: frozenset[str]
    public: bool = False  # and every public one

    @classmethod
    def of_prompts(cls, space: str) -> "Audience":
        return cls(frozenset([space] if is_public(space) else [space, TEAM]))

    @classmethod
    def of_person(cls, name: str, shared: Iterable[str]) -> "Audience":
        return cls(frozenset([TEAM, f"private:{name}", *shared]), public=True)

    def sees(self, space: str) -> bool:
        return space in self.spaces or (self.public and is_public(space))


def public_space(source: str, place: str) -> str:
    return f"public:{source}/{place}"


def private_space(source: str, place: str) -> str:
    """Return a private room's space. A person's own space is `private:` and their sender name instead."""
    return f"private:{source}/{place}"


def of_peer(name: str) -> str:
    """Return a peer's space. It is public, since a peer is not on the team."""
    return public_space(A2A, name)


def peer_in(space: str) -> str | None:
    """Return the name of the peer whose space this is, or None."""
    return space.removeprefix(of_peer("")) if space.startswith(of_peer("")) else None


def peer_sender(name: str) -> str:
    return f"{A2A}:{name}"


def is_peer(sender: str) -> bool:
    return sender.startswith(peer_sender(""))
