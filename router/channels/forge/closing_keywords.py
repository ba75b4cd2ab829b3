"""Closing keywords, as in "Fixes #12", which make a forge close an issue when a change is merged.

An issue is named `owner/repository#12` here, in lower case, or by its key in a tracker, such as `shop-12`.
The patterns cover what any forge acts on. Gitea also reopens issues, and closes a pull request that is named as `!12`.
"""

import re
from collections.abc import Collection

BREAK = "\u200b"  # a space of no width

_KEYWORD = re.compile(
    r"(?i)(?<![a-z0-9])(?:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?"
    r"|reopen(?:s|ed)?)(?![a-z0-9])"
)
_GAP = r"(?:\s++|[:*_~`\\\[(<]|&nbsp;|</?[a-z]{1,10}>|issues? ){0,20}"
_ISSUE = (
    r"(?:\[[^\]\n]{0,200}\]\()?(?P<url>https?://[^\s,<>()]{1,2000})"
    r"|(?:(?P<repository>[\w./-]{0,255})(?:#|&#0*35;|&#x0*23;|&num;)|g[hl]-)(?P<number>[0-9]+)"
    r"|(?P<pull>[\w./-]{0,255}![0-9]+)"
    r"|(?P<key>(?-i:[A-Z][A-Z0-9_]{1,50})-[0-9]+|\[(?:issue|work_item):[\w./-]{1,255}\])"
)
_FIRST = re.compile(rf"(?i){_GAP}?(?P<issue>{_ISSUE})")
_NEXT = re.compile(rf"(?i) *+,? *+(?:and ++)?(?:issues? ++)?(?P<issue>{_ISSUE})")
_ANYWHERE = re.compile(rf"(?i)(?<![\w./-])(?:{_ISSUE})")
_LINK = re.compile(r"https?://[^/]+/(.+?)(?:/-)?/(?:issues|work_items)/([0-9]+)")
_STANDARD = re.compile(r"(utf|sha|iso|rfc|cve|pep|aes)-[0-9]+")  # these look like a tracker's keys


def inert(text: str, repository: str, allowed: Collection[str]) -> str:
    """Return the text with invisible breaks, so it closes only `allowed` issues. GitLab acts on code, so that too."""
    breaks = []
    for keyword in _KEYWORD.finditer(text):
        found, at = _FIRST.match(text, keyword.end()), keyword.start() + 1
        while found and ((name := _name(found, repository)) in allowed or _STANDARD.fullmatch(name)):
            if found := _NEXT.match(text, found.end()):  # on GitLab, one keyword closes a whole list
                at = found.start("issue")
        if found:
            breaks.append(at)
    cuts = sorted(set(breaks))
    return BREAK.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))


def named_in(text: str, repository: str) -> set[str]:
    names = {_name(found, repository) for found in _ANYWHERE.finditer(text)}
    return {name for name in names if name and not _STANDARD.fullmatch(name)}


def _name(found: re.Match[str], repository: str) -> str:
    """Return the name of the matched issue, or "" for anything but an issue."""
    if found["pull"]:
        return ""
    if found["url"]:
        link = _LINK.match(found["url"])
        return f"{link[1]}#{link[2]}".lower() if link else ""
    return (found["key"] or f"{found['repository'] or repository}#{found['number']}").lower()
