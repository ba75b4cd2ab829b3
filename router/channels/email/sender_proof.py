"""Whether the server that received a mail found its `From` to be true.

A sender can write any header, so the work is in telling the server's own from those below them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nightdesk.router.channels.email.mime import Mail

# The names under which each provider reports. They differ from one mail to the next, or from one check to the next.
_PROVIDERS = {
    "gmail": r"mx\.google\.com",
    "outlook": r"mx\.microsoft\.com",
    "fastmail": r"([\w-]+\.)*messagingengine\.com",
    "icloud": r"([\w-]+\.)*icloud\.com",
    "yahoo": r"([\w-]+\.)*yahoo\.com",
    "ses": r"amazonses\.com",
    "sendgrid": r"([\w-]+\.)*sendgrid\.(net|com)",
}
_HEADER = "authentication-results"
_PIECE = re.compile(r'\\.|[()";]|\s+|[^\\()";\s]+|\\')


@dataclass(frozen=True)
class _Result:
    method: str
    outcome: str
    about: Mapping[str, str]

    def domain(self, key: str) -> str:
        return self.about.get(key, "").strip('"<>').rpartition("@")[2]


def provider(authserv_id: str | None) -> str | None:
    """Return the provider that the setting `authserv_id` names, directly or by one of its servers, or None."""
    given = (authserv_id or "").lower()
    return next((name for name, servers in _PROVIDERS.items() if given == name or re.fullmatch(servers, given)), None)


def is_proven(mail: Mail, address: str, authserv_id: str | None, sendgrid_dkim: str | None = None) -> bool:
    """Whether DMARC passed for this address's domain, or a DKIM signature of that domain did.

    SendGrid adds no header, so where it gives its `dkim` field, that alone counts.
    """
    if len(mail.headers.get("from", ())) != 1 or len(mail.addresses("from")) != 1:
        return False
    domain = address.rpartition("@")[2]
    if sendgrid_dkim is not None:
        return f"@{domain}:pass" in "".join(sendgrid_dkim.lower().split()).strip("{}").split(",")
    # SES copies the sender's greeting into its results unquoted, where it could pose as one. It copies it here too.
    if not authserv_id or re.search(r"\b(dkim|dmarc)(/\d+)?=", mail.header("received-spf").lower()):
        return False
    results = _own_results(mail, authserv_id.lower())
    dmarc = [result for result in results if result.method == "dmarc"]
    if len(dmarc) > 1 or any(result.outcome == "fail" for result in dmarc):
        return False
    if any(result.domain("header.from") == domain for result in dmarc) and (
        dmarc[0].outcome == "pass" or (provider(authserv_id) == "outlook" and _stayed_inside(mail, results))
    ):
        return True
    return any(result.method == "dkim" and result.outcome == "pass" and _signer(result) == domain for result in results)


def _signer(result: _Result) -> str | None:
    signer, identity = result.domain("header.d"), result.domain("header.i")
    if signer and identity and not f".{identity}".endswith(f".{signer}"):
        return None
    return signer or identity


def _stayed_inside(mail: Mail, results: Sequence[_Result]) -> bool:
    """Return whether this is Microsoft 365 mail between colleagues, which it neither signs nor checks.

    Mail from outside always gets an SPF result.
    """
    marks = [mark.lower() for mark in mail.headers.get("x-ms-exchange-organization-authas", ())]
    return marks == ["internal"] and {(each.method, each.outcome) for each in results} == {
        ("dkim", "none"),
        ("dmarc", "none"),
    }


def _own_results(mail: Mail, authserv_id: str) -> list[_Result]:
    name = provider(authserv_id)
    if name == "sendgrid":
        return []
    if name == "outlook":  # its header may name no server, so only its place shows whose it is
        top = mail.header(_HEADER)
        return _results(top) if re.fullmatch(f"|{_PROVIDERS[name]}", _server(top)) else []
    results: list[_Result] = []
    for header in _own_headers(mail, _PROVIDERS[name] if name else re.escape(authserv_id)):
        results += (found := _results(header))
        # Fastmail and iCloud write several headers. What follows the one with their last check is the sender's.
        last = {"fastmail": {"dkim", "dmarc", "spf"}, "icloud": {"spf"}}.get(name or "")
        if not (last and found) or any(result.method in last for result in found):
            break
    return results


def _own_headers(mail: Mail, servers: str) -> Iterator[str]:
    """Yield these servers' topmost results header, and those that follow before another server's or a `Received`."""
    begun = False
    for name, value in mail.lines:
        if name == _HEADER and _server(value) and re.fullmatch(servers, _server(value)):
            begun = True
            yield value
        elif begun and name in (_HEADER, "received"):
            return


def _server(header: str) -> str:
    """Return the name of the server that wrote a results header, or "" if the header starts with a result."""
    first = re.split(r"[\s;(]", header, maxsplit=1)[0].lower()
    return "" if "=" in first else first


def _results(header: str) -> list[_Result]:
    """Parse a results header. Most providers depart from RFC 8601, so words that don't fit it are skipped."""
    results = []
    for first, *rest in filter(None, _clauses(header.lower())):
        if stated := re.fullmatch(r"([\w-]+)(?:/\d+)?=(\w+)", first):
            about = {key: value for key, _, value in (word.partition("=") for word in reversed(rest))}
            results.append(_Result(stated[1], stated[2], about))
    return results


def _clauses(header: str) -> list[list[str]]:
    """Return the words of each clause between semicolons, less comments, or [] if a comment or quote is unclosed."""
    clauses, depth, quoted = [[""]], 0, False
    for piece in _PIECE.findall(header):
        if not depth and (quoted or piece == '"'):
            quoted ^= piece == '"'
            clauses[-1][-1] += piece
        elif depth or piece in "()":
            depth += (piece == "(") - (piece == ")")
            if depth < 0:
                return []
            clauses[-1].append("")
        elif piece == ";":
            clauses.append([""])
        elif piece.isspace():
            clauses[-1].append("")
        else:
            clauses[-1][-1] += piece
    return [] if depth or quoted else [list(filter(None, words)) for words in clauses]
