"""Text as search terms, cut the same way for every database and for queries."""

import re
import unicodedata

# Scripts that put no spaces between words, and Korean, which joins particles to them.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are no letters to `re`
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}])+)")
_ACCENTS = re.compile("[\u0300-\u036f]")
_LONGEST = 48


def fold(text: str) -> str:
    """Return the text without case, width or accents, however its characters were composed."""
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("đ", "d")


def of_text(text: str) -> list[str]:
    """Return a text's terms: words, or in an unspaced script pairs of characters. None holds ASCII punctuation."""
    terms: list[str] = []
    for run, word in _WORD.findall(fold(text)):
        terms += [run[at : at + 2] for at in range(len(run))] if run else [_singular(word[:_LONGEST])]
    return terms


def of_query(text: str) -> list[str]:
    """Return a query's terms, each once. A run's last character is left out, as the text sought may go on there."""
    terms: list[str] = []
    for run, word in _WORD.findall(fold(text)):
        terms += [run[at : at + 2] for at in range(max(1, len(run) - 1))] if run else [_singular(word[:_LONGEST])]
    return list(dict.fromkeys(terms))


def is_prefix(term: str) -> bool:
    """Whether a query's term also finds the terms that begin with it: "deploy" finds "deployed"."""
    return bool(re.fullmatch(f"[{_UNSPACED}]", term)) or (len(term) > 3 and term.isalpha())


def _singular(word: str) -> str:
    return word[:-1] if len(word) > 3 and word.endswith("s") and not word.endswith("ss") else word
