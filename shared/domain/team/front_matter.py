"""A skill's `name` and `description`, as their writer meant them.

Front matter is YAML by the standard. But people write `key: any words`, and other agents take that: a colon would be an
error, and a # would end the text. So each of the two is read by itself, and as YAML only where it uses YAML's quoting.
"""

import re
from contextlib import suppress

import yaml

_KEY = r"""["']?{}["']?[ \t\xa0]*:"""
_ANY_KEY = r"[\w.-]+"


def value(front: str, key: str) -> str:
    """Return the value of a key in the front matter, or "" if it is not there."""
    whole = _yaml(front)
    exact = whole.get(key) if isinstance(whole, dict) else None
    indent = re.search(r"(?m)^( *)[^\s#]", front)
    margin = indent[1] if indent else ""
    further = rf"\n(?!{margin}(?:#|{_KEY.format(_ANY_KEY)})).*"
    entry = re.search(rf"(?m)^{margin}{_KEY.format(key)}(.*(?:{further})*)", front)
    written = entry[1].strip() if entry else ""
    anchor = re.match(r"&(\S+)", written)  # one that nothing refers to is a word, as in "&more"
    is_yaml = written.startswith(('"', "'", "|", ">", "*", "!!")) or (anchor and f"*{anchor[1]}" in front)
    if isinstance(exact, str) and (not entry or is_yaml or key == "name"):
        return exact
    if written.startswith(('"', "'")) and isinstance(quoted := _yaml(written), str):
        return quoted
    if block := re.match(r"[|>][-+\d]{0,2}[ \t]*(#.*)?(\n|$)", written):
        return written[block.end() :].strip()
    if len(written) > 1 and written[0] + written[-1] in ('""', "''", "\u201c\u201d"):
        return written[1:-1]
    return written


def _yaml(text: str) -> object:
    with suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return yaml.load(text, yaml.BaseLoader)  # which makes only strings, lists and dictionaries
    return None
