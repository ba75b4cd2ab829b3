"""Turns A2A's parts into text and files, and back."""

import json
import mimetypes
from collections.abc import Iterable

from a2a.helpers import get_data_parts
from a2a.types import Part

from nightdesk.router.intake.incoming import Attachment
from nightdesk.shared.base.text import clean

HOPS = "nightdesk.hops"  # in a message's metadata: how many agents have passed the work on


def read(parts: Iterable[Part], between: str = "\n\n") -> tuple[str, list[Attachment]]:
    """Return the text and the files. Data becomes JSON, and a file that is given by its address is only named."""
    texts, files = [], []
    for part in parts:
        if part.HasField("raw"):
            name = part.filename or f"file{mimetypes.guess_extension(part.media_type) or ''}"
            files.append(Attachment(clean(name), part.raw))
        elif part.HasField("url"):
            texts.append(f"\n{part.filename or 'File'}: {part.url}\n")
        elif part.HasField("data"):
            texts.append(f"\n{json.dumps(*get_data_parts([part]), ensure_ascii=False)}\n")
        else:
            texts.append(part.text)
    return clean(between.join(texts)).strip(), files


def of_file(name: str, content: bytes) -> Part:
    return Part(raw=content, filename=name, media_type=mimetypes.guess_type(name)[0] or "application/octet-stream")
