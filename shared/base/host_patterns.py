"""Host patterns, as people give them: a name, an address, or `*.example.com` for the names below one."""

import contextlib
import re
from functools import cache
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def checked(text: str, *, hosting: bool = False) -> str:
    """Return the pattern in its usual form, or raise `ValueError` with the cause. `hosting` lets `*.github.io` pass."""
    pattern = text.strip().lower().removesuffix(".")
    with contextlib.suppress(ValueError):
        if "%" not in pattern:
            return str(ip_address(pattern.removeprefix("[").removesuffix("]")))
    if cause := _fault(pattern, hosting):
        raise ValueError(f"{text[:80]!r} {cause}")
    return pattern


def matches(pattern: str, host: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern


def is_within(pattern: str, wider: str) -> bool:
    return pattern == wider or matches(wider, pattern)


def _fault(pattern: str, hosting: bool) -> str | None:
    name = pattern.removeprefix("*.")
    if not pattern.strip("*.") and "*" in pattern:
        return 'is too wide: it covers every host. To allow all, set sandbox.network = "internet"'
    if re.search("[/:@]", name):
        return "is not a host: give only its name, as in api.example.com, with no scheme, port, path or range"
    if "*" in name:
        return "is not a host: a * may stand only at the start, as in *.example.com"
    if not name.isascii():
        return "is not a host: give an international name in its xn-- form"
    if not _NAME.fullmatch(name) or name.rpartition(".")[2].isdigit():
        return "is neither a host's name nor an address"
    if name != pattern and _is_open_to_all(name, hosting):
        return f"is too wide: anyone can get a name below {name}. Name the hosts themselves"
    return None


def _is_open_to_all(name: str, hosting: bool) -> bool:
    """Return whether anyone can get a name below this one, by the Public Suffix List. An unlisted ending is private."""
    return any(_suffixes(hosting).is_public(each) for each in (name, f"any.{name}", f"s3.{name}"))


@cache
def _suffixes(only_icann: bool) -> "PublicSuffixList":
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList(accept_unknown=False, only_icann=only_icann)


def _valid(text: str, *, hosting: bool = False) -> str:
    try:
        return checked(text, hosting=hosting)
    except ValueError as error:
        raise PydanticCustomError("host", "{cause}", {"cause": str(error)}) from None


Pattern = Annotated[str, AfterValidator(_valid)]
Limit = Annotated[str, AfterValidator(lambda text: _valid(text, hosting=True))]  # for sandbox.allow_hosts
