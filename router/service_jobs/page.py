"""`fetch`: the sandbox downloads a page, so that its network policy holds, and a router makes text of it.

A repeat converts the same download again. The download is a job, and so starts at most once.
"""

import asyncio
import hashlib
from dataclasses import dataclass

from nightdesk.router.service_jobs.base import SPOOL, ServiceJob, script, take_steps
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Owner

MAX_BYTES = 5 * 2**20
SECONDS = 30
PAGE_CHARS = 12_000
_MARK = "Downloaded:\n"
_TIMED_OUT = "28"  # curl's exit code

# With --noproxy '', not even a redirect to localhost goes around the proxy. ulimit bounds endless headers.
_DOWNLOAD = rf"""
mkdir -p "$HOME/.nightdesk/pages/$key" && cd "$HOME/.nightdesk/pages/$key"
if [ "$offset" = 0 ] || [ ! -s about ]; then
    command -v curl >/dev/null || {{ echo 'This needs curl, which the sandbox does not have.'; exit 1; }}
    rm -f about; : >headers
    {{
        ulimit -f 4096; code=0
        curl -q --silent --show-error --no-buffer --globoff --compressed --location --max-redirs 10 \
            --proto =http,https --proto-redir =http,https --noproxy '' --max-time "$seconds" \
            --user-agent Nightdesk --dump-header headers --url "$url" \
            --write-out '%{{stderr}}type %{{content_type}}\nurl %{{url_effective}}\n' 2>said || code=$?
        echo "code $code" >>said
    }} | head -c {MAX_BYTES + 1} >body
    {{
        grep -a '^HTTP/' headers | tail -n 1 | sed 's/^[^ ]* /status /'
        echo "bytes $(($(wc -c <body)))"; cat said
    }} | cut -b 1-2000 >about
fi
echo Downloaded:; cat about
"""


@dataclass(frozen=True)
class Download:
    """What curl reported about a download."""

    before: str  # what the sandbox had to say before its first command
    url: str
    status: str
    type: str
    size: int
    code: str
    error: str

    @classmethod
    def parse(cls, output: str) -> "Download":
        before, _, about = output.partition(_MARK)
        told = {word: rest.strip() for word, _, rest in (line.partition(" ") for line in about.split("\n"))}
        url, status, kind, code, error = (told.get(word, "") for word in ("url", "status", "type", "code", "curl:"))
        size = int(told["bytes"]) if told.get("bytes", "").isdecimal() else 0
        return cls(before[-1500:], url, headline(status, 300), headline(kind, 100), size, code, headline(error, 300))

    @property
    def shortfall(self) -> str:
        if self.size > MAX_BYTES:
            return f"it is over the limit of {MAX_BYTES // 2**20} MiB"
        if self.code == _TIMED_OUT:
            return f"it had not ended after {SECONDS} seconds"
        return "" if self.code == "0" else f"curl failed: {self.error or self.code}"


def download(url: str, offset: int, seconds: int = SECONDS) -> operations.Command:
    """Return the command that downloads a page. A later offset reuses the first copy, in case the page changes."""
    return script(_DOWNLOAD, url=url, key=_key(url), offset=str(offset), seconds=str(seconds))


async def run(service_job: ServiceJob) -> str | None:
    from nightdesk.router.service_jobs import page_text  # large, and many services never fetch

    asked = operations.Page.of(service_job.job)
    url, offset = asked.url, asked.offset
    if not service_job.steps:
        await service_job.turn.write(take_steps, download(url, offset))
        return None
    service_job.check_steps()
    got, path = Download.parse(service_job.steps[0].output), f"{SPOOL}/pages/{_key(url)}/body"
    if got.shortfall and not got.size:
        answer = f" The last answer was {got.status}." if got.status else ""
        raise ServiceJobError(f"{got.before}Nothing was fetched: {got.shortfall}.{answer}")
    if page_text.is_binary(got.type):
        return describe(got, None, offset, path)
    if len(service_job.steps) == 1:
        await service_job.turn.write(take_steps, operations.Fetch(paths=[path], temporary=True))
        return None
    body = await service_job.turn.write(_content, service_job.steps[1].files)
    text = await asyncio.to_thread(page_text.convert, body[:MAX_BYTES], got.type, got.url)
    return describe(got, text, offset, path)


def describe(got: Download, text: str | None, offset: int, path: str) -> str:
    head = f"{got.before}[{headline(got.url, 500)}: {got.status}, {got.type or 'no type'}]"
    if got.shortfall:
        head += f"\n[Only the start was fetched: {got.shortfall}.]"
    if text is None:
        return f"{head}\n[This is not text. {got.size:,} bytes are in {path}, for a command to read.]"
    if not text.strip():
        return f"{head}\n[It has no text. A page that scripts draw needs a browser.]"
    if offset >= len(text):
        raise ServiceJobError(f"The page has only {len(text)} characters.")
    end = offset + PAGE_CHARS
    if end >= len(text):
        return f"{head}\n{text[offset:]}"
    end = text.rfind("\n", end - PAGE_CHARS // 10, end) + 1 or end
    return f"{head}\n{text[offset:end]}\n[{len(text) - end} more characters. To read on, fetch with offset {end}.]"


def _key(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:16]


def _content(tx: Tx, owner: Owner, files: list[int]) -> bytes:
    return b"".join(tx.get_one(File, number).content for number in files)
