"""Turns a page's rows into HTML. Everything is escaped, and the browser is told to run no script but ours."""

from datetime import UTC, datetime
from functools import cache

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from nightdesk.router.changes import patches
from nightdesk.router.intake import release
from nightdesk.router.web.dashboard import markdown
from nightdesk.shared.base.text import clean, clip, headline

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def html(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(clean(_environment().get_template(f"{template}.html").render(values)), status, HEADERS)


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


@cache
def _environment() -> Environment:
    loader = PackageLoader("nightdesk.router.web.dashboard")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, auto_reload=False)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {
        "headline": lambda text, limit=120: headline((text or "")[: limit * 4], limit),
        "clip": clip,
        "words": release.words,
        "spelled_out": lambda name: patches.legible(name.encode()),
        "markdown": markdown.render,
        "plain": markdown.plain,
        "duration": duration,
        "iso": lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds"),
        "usd": lambda amount: f"${amount:,.2f}" if amount >= 0.005 or not amount else "under $0.01",
    }
    return environment
