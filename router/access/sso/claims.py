"""What the settings make of the provider's claims: a role, and a name."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from nightdesk.router.access.sso.provider import Claims
from nightdesk.router.access.tokens import digest
from nightdesk.shared.settings.main import PERSON, Settings
from nightdesk.shared.settings.sso import Sso


@dataclass(frozen=True)
class Someone:
    subject: str
    address: str | None  # only if it is verified
    groups: list[str]
    role: Literal["member", "operator"] | None
    listed_as: str | None  # their name under [people]
    own_name: str  # for one who is not listed


def read(claims: Claims, settings: Settings) -> Someone:
    sso, subject = settings.sso, claims["sub"]
    address, groups = _verified_address(claims, sso), _groups(claims, sso.groups_claim)

    def is_among(wanted_groups: list[str], addresses: list[str]) -> bool:
        theirs = {address, f"*@{address.rpartition('@')[2]}"} if address else set()
        return bool({*groups} & {*wanted_groups} or theirs & {each.lower() for each in addresses})

    is_operator, is_member = is_among(sso.operator_groups, sso.operators), is_among(sso.member_groups, sso.members)
    role: Literal["member", "operator"] | None = "operator" if is_operator else "member" if is_member else None
    listed_as = _listed_as(subject, address, settings)
    return Someone(subject, address, groups, role, listed_as, _own_name(claims, address, settings))


def _verified_address(claims: Claims, sso: Sso) -> str | None:
    """Only an ASCII address counts: some other letters have a lower case in ASCII, and would pass for a colleague's."""
    address, verified = claims.get("email"), claims.get("email_verified", sso.assume_verified)
    is_address = isinstance(address, str) and re.fullmatch("[!-?A-~]+@[!-?A-~]+", address)
    return str(address).lower() if is_address and (verified is True or verified == "true") else None


def _groups(claims: Claims, name: str) -> list[str]:
    found: Any = claims
    for key in [name] if name in claims else name.split("."):  # a claim's own name may be an address, with dots
        found = found.get(key) if isinstance(found, dict) else None
    return [each for each in (found if isinstance(found, list | dict) else [found]) if isinstance(each, str)]


def _listed_as(subject: str, address: str | None, settings: Settings) -> str | None:
    identities = {identity: name for name, known in settings.people.items() for identity in known}
    addresses = {identity.lower(): name for identity, name in identities.items()}
    return identities.get(f"sso:{subject}") or (addresses.get(f"email:{address}") if address else None)


def _own_name(claims: Claims, address: str | None, settings: Settings) -> str:
    """People choose their user names, so one gets a mark of the account, and can't be the name of anybody else."""
    if address and re.fullmatch(PERSON, address):
        return address
    chosen = re.sub("[^A-Za-z0-9._-]", "", str(claims.get("preferred_username") or address or "").partition("@")[0])
    mark = digest(f"{settings.sso.issuer} {claims['sub']}")[:10]
    return f"{chosen.lstrip('._-')[:40] or 'person'}-{mark}"
